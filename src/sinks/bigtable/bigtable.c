/*
 * bigtable.c
 *	  The Bigtable sink: its options, and which cell each column goes to.
 */
#include "postgres.h"

#include "sinks/bigtable/bigtable.h"
#include "transport/http.h"

#define DEFAULT_ADMIN_ENDPOINT "bigtableadmin.googleapis.com:443"
#define MARKER_QUALIFIER "_gcsink_row"

#define MAX_ID_LENGTH 50
#define MAX_FAMILY_LENGTH 64
#define MAX_QUALIFIER_BYTES 16384
#define MAX_MUTATIONS_PER_REQUEST 100000

/* Small enough for one node to finish all the requests in flight well within their deadline. */
#define DEFAULT_BATCH_ROWS 2000
#define BATCH_BYTES (1024 * 1024)

#define ID_CHARACTERS \
	"ASCII letters, digits, underscores, hyphens and dots, and does not start with a hyphen or dot."
#define ID_RULE(length) "1 to " CppAsString2(length) " " ID_CHARACTERS
#define FAMILY_RULE "A column family's name has " ID_RULE(MAX_FAMILY_LENGTH)

static bool
is_valid_id(const char *id, size_t max_length)
{
	size_t length = strspn(id, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.");

	return length > 0 && length <= max_length && id[length] == '\0' && *id != '-' && *id != '.';
}

static void
check_id(const char *name, const char *value)
{
	if (!is_valid_id(value, MAX_ID_LENGTH))
		option_invalid(name, value, "Give the ID alone. It has " ID_RULE(MAX_ID_LENGTH));
}

static void
check_family(const char *name, const char *value)
{
	if (!is_valid_id(value, MAX_FAMILY_LENGTH))
		option_invalid(name, value, FAMILY_RULE);
}

static void
check_delimiter(const char *name, const char *value)
{
	if (*value == '\\')
		option_invalid(name, value,
					   "A delimiter cannot start with a backslash, which is the escape character.");
}

static const OptionSpec bigtable_options[] = {
	{"instance_id", SCOPE_SERVER, OPTION_WORD, .check = check_id},
	{"app_profile_id", SCOPE_SERVER, OPTION_WORD, .connection = true, .check = check_id},
	{"admin_endpoint", SCOPE_SERVER, OPTION_WORD, .privileged = true, .connection = true,
	 .check = option_check_address},
	{"column_family", SCOPE_TABLES | SCOPE_COLUMN, OPTION_WORD, .check = check_family},
	{"rowkey_delimiter", SCOPE_TABLES, OPTION_TEXT, .may_be_empty = true, .check = check_delimiter},
	{"rowkey_format", SCOPE_TABLES, CHOICES("text", "fixed", "ordered")},
	{"width", SCOPE_COLUMN, OPTION_INTEGER, 1, MAX_KEY_BYTES},
	{"layout", SCOPE_TABLES, OPTION_CHOICE, .choices = bigtable_layouts},
	{"storage", SCOPE_TABLES | SCOPE_COLUMN, CHOICES("binary", "text"), .gives_form = true},
	{"null_mode", SCOPE_TABLES, OPTION_CHOICE, .choices = bigtable_null_modes},
	{"unmapped_columns", SCOPE_TABLES, CHOICES("keep", "delete")},
	{"time_basis", SCOPE_TABLES, OPTION_CHOICE, .choices = bigtable_time_bases},
	{"version_column", SCOPE_TABLES, COLUMNS, .maximum = 1},
	{"version_unit", SCOPE_TABLES, CHOICES("us", "ms"), .needs = "version_column"},
	{"max_versions", SCOPE_TABLES, OPTION_INTEGER, 1, PG_INT32_MAX, .for_creation = true},
	{"max_age", SCOPE_TABLES, OPTION_SECONDS, .for_creation = true},
	{NULL},
};

static Cell
make_cell(int column, const ValueType *type, const char *family, const char *qualifier)
{
	Cell cell = {column, type, bytes_of_string(family), bytes_of_string(qualifier)};

	cell.encoded_name = bigtable_encode_cell_name(&cell);
	return cell;
}

static Cell
locate_column(const Destination *destination, int position, const char *default_family)
{
	const Column *column = &destination->table->columns[position];
	const char *family = option_text(column->options, "column_family", NULL);
	const char *given_name = option_text(column->options, "column_name", "");
	const char *qualifier = destination->column_names[position];

	if (strchr(given_name, ':') != NULL)
	{
		char *prefix = pnstrdup(qualifier, strcspn(qualifier, ":"));

		if (!is_valid_id(prefix, MAX_FAMILY_LENGTH))
			option_invalid("column_name", given_name,
						   "Give qualifier or family:qualifier. " FAMILY_RULE);
		if (family != NULL && strcmp(family, prefix) != 0)
			ereport(ERROR, errcode(ERRCODE_FDW_INVALID_ATTRIBUTE_VALUE),
					errmsg("column \"%s\" of table \"%s\" is given two column families",
						   column->name, destination->table->name),
					errhint("Drop its option \"column_family\", or correct \"column_name\"."));
		family = prefix;
		qualifier += strlen(prefix) + 1;
	}
	if (strlen(qualifier) > MAX_QUALIFIER_BYTES)
		ereport(ERROR, errcode(ERRCODE_NAME_TOO_LONG),
				errmsg("qualifier of column \"%s\" of table \"%s\" is too long", column->name,
					   destination->table->name),
				errdetail("Bigtable allows %d bytes.", MAX_QUALIFIER_BYTES),
				errhint("Shorten its option \"column_name\"."));
	if (strcmp(qualifier, MARKER_QUALIFIER) == 0)
		ereport(ERROR, errcode(ERRCODE_RESERVED_NAME),
				errmsg("column \"%s\" of table \"%s\" has the reserved qualifier \"%s\"",
					   column->name, destination->table->name, MARKER_QUALIFIER),
				errhint("Give it another with option \"column_name\"."));
	return make_cell(position, &column->type, family != NULL ? family : default_family, qualifier);
}

static void
locate_columns(const Destination *destination, Bigtable *bigtable)
{
	const TableDesc *table = destination->table;
	const char *family = option_text(destination->options, "column_family", "cf");
	Cell *cells = palloc(sizeof(Cell) * table->column_count);
	int count = 0;

	for (int i = 0; i < table->column_count; i++)
	{
		if (table_is_key_column(table, i) || i == bigtable->version_column)
			continue;
		cells[count] = locate_column(destination, i, family);
		bigtable_choose_coding(destination, &cells[count++]);
	}

	/* The marker shares a column's family, so that it needs none of its own. */
	bigtable->marker =
		make_cell(-1, NULL, count > 0 ? cells[0].family.data : family, MARKER_QUALIFIER);

	qsort(cells, count, sizeof(Cell), bigtable_compare_cells);
	for (const Cell *cell = cells; cell < cells + count; cell++)
		destination->column_places[cell->column] =
			psprintf("%s:%s", cell->family.data, cell->qualifier.data);
	bigtable->cells = cells;
	bigtable->cell_count = count;
}

static void
locate_table(Destination *destination, Bigtable *bigtable)
{
	List *options = destination->options;

	bigtable->instance_path = psprintf("projects/%s/instances/%s", destination->project_id,
									   destination_require_option(destination, "instance_id"));
	if (!is_valid_id(destination->table_name, MAX_ID_LENGTH))
		ereport(ERROR, errcode(ERRCODE_INVALID_NAME),
				errmsg("\"%s\" is not a valid name for a Bigtable table",
					   utf8_to_server(bytes_of_string(destination->table_name))),
				errdetail("A table's name has %s", ID_RULE(MAX_ID_LENGTH)),
				errhint("Give such a name in option \"table_name\"."));
	bigtable->table_path =
		psprintf("%s/tables/%s", bigtable->instance_path, destination->table_name);
	destination->address = utf8_to_server(bytes_of_string(bigtable->table_path));

	bigtable->app_profile_id = pstrdup(option_text(options, "app_profile_id", ""));
	bigtable->data_routing =
		psprintf("table_name=%s&app_profile_id=%s", url_escape(bigtable->table_path),
				 url_escape(bigtable->app_profile_id));

	bigtable->admin_endpoint = destination->endpoint;
	if (!destination->endpoint.plaintext)
		bigtable->admin_endpoint.address =
			option_text(options, "admin_endpoint", DEFAULT_ADMIN_ENDPOINT);
}

static void
bigtable_open(Destination *destination)
{
	Bigtable *bigtable = palloc0(sizeof(Bigtable));
	List *options = destination->options;

	destination->state = bigtable;
	locate_table(destination, bigtable);
	destination_require_key(destination);
	bigtable_choose_layout(destination, bigtable);
	locate_columns(destination, bigtable);
	bigtable->max_versions = option_integer(options, "max_versions", 1);
	bigtable->max_age_seconds = option_seconds(options, "max_age");

	destination->mode = WRITE_UNFENCED;
	destination->batch_rows =
		Min(option_integer(options, "batch_size", DEFAULT_BATCH_ROWS),
			MAX_MUTATIONS_PER_REQUEST / bigtable_max_mutations_per_row(bigtable));
	destination->batch_bytes = BATCH_BYTES;
}

const Sink bigtable_sink = {
	.name = "bigtable",
	.title = "Bigtable",
	.default_endpoint = "bigtable.googleapis.com:443",
	.default_timeout_ms = 10 * 1000,
	.options = bigtable_options,
	.request_cost = 1000,
	.check_options = bigtable_check_options,
	.open = bigtable_open,
	.why_unused = bigtable_why_unused,
	.prepare = bigtable_prepare,
	.begin_prepare = bigtable_begin_prepare,
	.encode_key = bigtable_encode_key,
	.encode_change = bigtable_encode_change,
	.send = bigtable_send,
	.poll = bigtable_poll,
	.scan_begin = bigtable_scan_begin,
	.scan_next = bigtable_scan_next,
	.scan_estimate = bigtable_scan_estimate,
	.check_setup = bigtable_check_setup,
	.schema_option = "instance_id",
	.list_tables = bigtable_list_tables,
	.describe_table = bigtable_describe_table,
};
