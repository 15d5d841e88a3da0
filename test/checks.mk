# Targets that check the parsers, and gcsink against another emulator or a real Google Cloud project.

FUZZ_CC ?= clang
FUZZ_SECONDS ?= 300
FUZZ_TARGETS ?=

# An archive, so that the linker takes only what the parsers use.
PARSER_OBJS = $(filter src/change/% src/sinks/% src/transport/% build/proto/%,$(OBJS))

PARSER_TARGETS = $(filter-out %/driver.c,$(wildcard test/fuzz/*.c))

build/parsers.so: $(PARSER_TARGETS) test/fuzz/parsers.h $(PARSER_OBJS)
	$(RM) $(@:.so=.a) && $(AR) rcsT $(@:.so=.a) $(PARSER_OBJS)
	$(CC) $(CFLAGS) $(CFLAGS_SL) $(CPPFLAGS) -shared -o $@ $(PARSER_TARGETS) $(@:.so=.a) $(LDFLAGS) $(SHLIB_LINK)

FUZZ_OBJS = $(PARSER_OBJS:%=build/fuzz/%)
FUZZ_MAIN_OBJS = $(patsubst %.c,build/fuzz/%.o,$(wildcard test/fuzz/*.c))
FUZZ_FLAGS = -g -O1 -fPIC -fwrapv -fno-strict-aliasing -fno-omit-frame-pointer -Wno-ignored-attributes \
	-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all
FUZZ_WRAPPED = palloc palloc0 palloc_extended repalloc pfree
clang_runtime = $$($(FUZZ_CC) -print-file-name=libclang_rt.$(1)-$$(uname -m).$(2))

build/fuzz/%.o: %.c build/major-version | $(PROTO_SOURCES)
	@mkdir -p $(@D)
	$(FUZZ_CC) $(FUZZ_FLAGS) $(CPPFLAGS) -MMD -MP -c -o $@ $<

-include $(FUZZ_OBJS:.o=.d) $(FUZZ_MAIN_OBJS:.o=.d)

# Bound to itself, or the preloaded sanitizer's empty hooks would take libFuzzer's coverage.
build/fuzz/fuzz.so: $(FUZZ_MAIN_OBJS) $(FUZZ_OBJS) test/checks.mk
	$(RM) $(@:.so=.a) && $(AR) rcsT $(@:.so=.a) $(FUZZ_OBJS)
	$(FUZZ_CC) -shared -o $@ $(FUZZ_MAIN_OBJS) $(@:.so=.a) $(FUZZ_WRAPPED:%=-Wl,--wrap=%) \
		-Wl,-Bsymbolic-functions $(call clang_runtime,fuzzer_no_main,a) -lstdc++ $(LDFLAGS) $(SHLIB_LINK)

# Starts the sanitizer before any library can: started by a malloc under gettext's lock, it hangs.
build/fuzz/start.so:
	@mkdir -p $(@D)
	$(FUZZ_CC) -fsanitize=address -fPIC -shared -Wl,-z,initfirst -o $@ -x c /dev/null

fuzz:
	@test/setup --fuzz
	@$(MAKE) --silent build/fuzz/fuzz.so build/fuzz/start.so
	@PATH='$(bindir)':"$$PATH" PYTHONPATH=test $(VENV)/bin/python -m fuzz --library build/fuzz/fuzz.so \
		--runtime $(call clang_runtime,asan,so) --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

# An environment of its own, since the emulator wants other versions than the tests do.
build/bqemulator/ready: test/second_opinion/requirements.txt
	@test/setup
	$(VENV)/bin/python -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile -r $<
	$(@D)/bin/pip install --quiet --no-compile --no-deps bqemulator==1.4.0
	@touch $@

second-opinion: build/bqemulator/ready
	+@EMULATOR_PYTHON='$(CURDIR)/build/bqemulator/bin/python' \
		test/sandbox python -m pytest test/second_opinion/checks.py $(PYTEST_ARGS)

.PHONY: fuzz second-opinion

# Only the command line counts, so that no variable of the environment can choose a project.
given = $(if $(filter command line,$(origin $(1))),$(strip $($(1))))

livecheck: export LIVECHECK_PROJECT = $(call given,PROJECT)
livecheck: export LIVECHECK_KEY = $(call given,KEY)
livecheck: export LIVECHECK_INSTANCE = $(call given,INSTANCE)
livecheck:
	$(if $(and $(call given,PROJECT),$(call given,KEY)),,$(error \
		name a project and a service account's key: make livecheck PROJECT=id KEY=file [INSTANCE=id]))
	+@test/sandbox python -m pytest test/livecheck/checks.py --timeout=900 $(PYTEST_ARGS)

.PHONY: livecheck
