/*
 * bigtable.h
 *	  What the files of the Bigtable sink share.
 *
 * docs/bigtable.md gives the layout of row keys and cells, which is stored data.
 */
#ifndef GCSINK_BIGTABLE_H
#define GCSINK_BIGTABLE_H

#include "sinks/bigtable/coding.h"
#include "sinks/bigtable/merge.h"
#include "sinks/key_range.h"
#include "transport/rpc.h"

#define BIGTABLE_DATA_METHOD(name) "/google.bigtable.v2.Bigtable/" name
#define BIGTABLE_ADMIN_METHOD(name) "/google.bigtable.admin.v2.BigtableTableAdmin/" name

#define MAX_KEY_BYTES 4096

/* These three are in the order of their options' choices. */
typedef enum ByteLayout
{
	LAYOUT_GCSINK,
	LAYOUT_SEATUNNEL,
	LAYOUT_STREAMSETS
} ByteLayout;

typedef enum NullMode
{
	NULL_DELETE,
	NULL_SKIP,
	NULL_EMPTY
} NullMode;

typedef enum TimeBasis
{
	TIME_COMMIT,
	TIME_PIPELINE_START,
	TIME_BATCH_START,
	TIME_SERVER
} TimeBasis;

/* How the parts of a row key are kept apart. */
typedef enum KeyJoining
{
	KEY_ESCAPED, /* as by text_key_append() */
	KEY_JOINED,	 /* by the delimiter alone, which may be empty or occur in a part */
	KEY_PACKED	 /* by their widths or end marks */
} KeyJoining;

typedef struct KeyPart
{
	int column;
	ValueKind kind;
	Coding coding;
	bool is_string; /* the empty text is one of its type's values */
	int width;		/* 0 if the coding decides */
	bool clamps;	/* text is cut to its width, or a NULL becomes an empty part */
} KeyPart;

/* Where a column's value is kept in each row. */
typedef struct Cell
{
	int column; /* -1 for the marker */
	const ValueType *type;
	Bytes family; /* both are followed by a NUL */
	Bytes qualifier;
	Bytes encoded_name; /* both of those, as the fields that a mutation starts with */
	Coding coding;
	bool is_string; /* as in a KeyPart */
} Cell;

/* A Destination's state.  Names are UTF-8. */
typedef struct Bigtable
{
	char *instance_path;
	char *table_path;
	char *app_profile_id; /* empty for the instance's default */
	const char *data_routing;
	Endpoint admin_endpoint;
	int max_versions;
	int max_age_seconds; /* 0 if there is no limit */

	ByteLayout layout;
	KeyJoining key_format;
	Bytes delimiter;
	KeyPart *parts;
	NullMode null_mode;

	TimeBasis time_basis;
	TimestampTz batch_start;
	int version_column; /* -1 if there is none */
	int version_unit;	/* in microseconds */

	/* For the columns but the key's and the version, in the order of bigtable_compare_cells(). */
	Cell *cells;
	int cell_count;

	/* A row without cells does not exist, so one that has only NULLs gets this empty one. */
	Cell marker;

	UnaryCall early_call; /* for the next Sink.prepare */
} Bigtable;

/* For qsort() and bsearch(). */
static inline int
bigtable_compare_cells(const void *a, const void *b)
{
	const Cell *one = a;
	const Cell *other = b;
	int order = bytes_compare(one->family, other->family);

	return order != 0 ? order : bytes_compare(one->qualifier, other->qualifier);
}

/* admin.c */
extern void bigtable_begin_prepare(Destination *destination);
extern Bytes bigtable_prepare(Destination *destination, bool may_create);
extern bool bigtable_table_is_missing(const Destination *destination);

/* layout.c */
extern const char *const bigtable_layouts[];
extern const char *const bigtable_null_modes[];
extern const char *const bigtable_time_bases[];
extern const char *bigtable_why_unused(const Destination *destination, const char *option,
									   int column);
extern void bigtable_check_options(List *options);
extern void bigtable_choose_layout(Destination *destination, Bigtable *bigtable);
extern void bigtable_choose_coding(const Destination *destination, Cell *cell);

/* key.c */
extern bool bigtable_encode_key(Destination *destination, const Value *row, StringInfo out,
								Refusal *refusal);
extern bool bigtable_append_key_part(const Destination *destination, const KeyPart *part,
									 Value value, bool may_cut, StringInfo out, Refusal *refusal);
extern KeyRange bigtable_key_range(const Destination *destination, List *conditions);

/* encode.c */
extern Bytes bigtable_encode_cell_name(const Cell *cell);
extern int bigtable_max_mutations_per_row(const Bigtable *bigtable);
extern bool bigtable_encode_change(Destination *destination, const Change *change, StringInfo out,
								   Refusal *refusal);

/* decode.c; these raise if the bytes do not suit the columns, and the values point into them */
extern Value bigtable_decode_cell(const Destination *destination, Bytes key, const Cell *cell,
								  Bytes bytes);

/* False if the row is to be left out. */
extern bool bigtable_read_key(const Destination *destination, Bytes key, KeyUse use, Value *row);

/* write.c */
extern void bigtable_send(Destination *destination, Request *request);
extern bool bigtable_poll(Destination *destination, Request *request);

/* filter.c; encoded RowFilters, of which the plain one passes the newest version of every cell */
extern Bytes bigtable_plain_filter(void);
extern Bytes bigtable_projection_filter(const Bigtable *bigtable, const bool *wanted);

/* setup.c */
extern void bigtable_check_setup(Destination *destination, SetupReport *report);

/* outline.c */
typedef struct TableOutline
{
	uint64 bytes;
	KeyRange *stretches; /* in order, of about equal size, and together all of the table */
	int stretch_count;
} TableOutline;

extern TableOutline bigtable_outline(const Destination *destination);

/* scan.c */
extern void *bigtable_scan_begin(Destination *destination, const ScanSpec *spec);
extern bool bigtable_scan_next(void *state, Value *row);
extern double bigtable_scan_estimate(void *state);

/* The same for all the cells of the first rows, which are left in the merger. */
extern void *bigtable_sample_begin(Destination *destination, Merger **merger);
extern bool bigtable_next_merged(void *state, Bytes *key, int *cell_count);

/* import.c */
extern List *bigtable_list_tables(Destination *destination);
extern bool bigtable_describe_table(Destination *destination, TableDesc *table);

#endif
