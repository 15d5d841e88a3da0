MODULE_big = gcsink
EXTENSION = gcsink
DATA = $(wildcard sql/gcsink--*.sql)
PGFILEDESC = "gcsink - foreign tables and CDC for Bigtable, BigQuery and Datastore"

PG_CONFIG ?= pg_config
PKG_CONFIG ?= pkg-config
PROTOC ?= protoc-c

PROTOS = $(shell find proto/google -name '*.proto' | sort)
PROTO_SOURCES = $(PROTOS:proto/%.proto=build/proto/%.pb-c.c)

# gRPC goes in a library of its own, so that only processes which call a service pay to load it.
GRPC_SOURCES = $(wildcard src/transport/grpc/*.c)
GRPC_OBJS = $(GRPC_SOURCES:.c=.o)
GRPC_MODULE = gcsink_grpc$(DLSUFFIX)

SOURCES = $(filter-out $(GRPC_SOURCES),$(shell find src -name '*.c' | sort))
OBJS = $(SOURCES:.c=.o) $(PROTO_SOURCES:.c=.o)

LIBRARIES = libprotobuf-c libcurl libcrypto jansson avro-c
PG_CPPFLAGS = -Isrc -isystem build/proto $(shell $(PKG_CONFIG) --cflags $(LIBRARIES))
PG_CFLAGS = -Werror=implicit-function-declaration -fvisibility=hidden
SHLIB_LINK = $(shell $(PKG_CONFIG) --libs $(LIBRARIES))

# Suites named remote_* need the local services, which "make test" starts.
SUITES = $(sort $(patsubst sql/%.sql,%,$(filter-out $(DATA),$(wildcard sql/*.sql))))
REGRESS = $(if $(BIGTABLE_EMULATOR_HOST),$(SUITES),$(filter-out remote_%,$(SUITES)))
EXTRA_CLEAN = $(GRPC_OBJS) $(GRPC_MODULE) build/proto $(OBJS:.o=.d) $(GRPC_OBJS:.o=.d)

# Nothing here is called from expressions, so the JIT has nothing to inline.
override with_llvm = no

PGXS := $(shell $(PG_CONFIG) --pgxs)
ifneq ($(wildcard $(PGXS)),)
include $(PGXS)

# A PostgreSQL from conda describes conda's compiler and C library, which need not be installed.
ifneq ($(findstring conda,$(CC)),)
ifeq ($(shell command -v $(CC)),)
CC = cc
AR = ar
override CFLAGS := $(filter-out -Wmissing-variable-declarations,$(CFLAGS)) -idirafter build/conda
$(OBJS) $(GRPC_OBJS): | build/conda/xlocale.h
build/conda/xlocale.h:
	@mkdir -p $(@D) && echo '#include <locale.h>' >$@
endif
endif
else
all install installcheck:
	$(error PostgreSQL's development files were not found; run "make setup" or set PG_CONFIG)
endif

$(OBJS) $(GRPC_OBJS): override CFLAGS += -MMD -MP
-include $(OBJS:.o=.d) $(GRPC_OBJS:.o=.d)

build/proto/%.pb-c.c: proto/%.proto
	@mkdir -p build/proto
	$(PROTOC) --proto_path=proto --c_out=build/proto $<

$(OBJS): | $(PROTO_SOURCES)

all: $(GRPC_MODULE)

$(GRPC_OBJS): override CFLAGS += $(CFLAGS_SL) -pthread $(shell $(PKG_CONFIG) --cflags-only-I grpc)

$(GRPC_MODULE): $(GRPC_OBJS)
	$(CC) $(CFLAGS) -shared -pthread -o $@ $^ $(LDFLAGS) $(LDFLAGS_SL) \
		$(shell $(PKG_CONFIG) --libs-only-L grpc) -lgrpc -lgpr

install: install-grpc
install-grpc: $(GRPC_MODULE) installdirs
	$(INSTALL_SHLIB) $< '$(DESTDIR)$(pkglibdir)/'

uninstall: uninstall-grpc
uninstall-grpc:
	rm -f '$(DESTDIR)$(pkglibdir)/$(GRPC_MODULE)'

.PHONY: install-grpc uninstall-grpc

-include debian/packages.mk test/targets.mk
