/*
 * descriptor.c
 *	  Binding the columns for writing, and telling the Write API how rows are encoded.
 *
 * A field's number is its column's position, from 1.  The commit time may follow, and for a keyed
 * write the kind of change and its sequence number.
 */
#include "postgres.h"

#include "google/bigquery/write.pb-c.h"
#include "sinks/bigquery/stage.h"
#include "transport/rpc.h"

#define PROTO(name) GOOGLE__PROTOBUF__FIELD_DESCRIPTOR_PROTO__##name

typedef Google__Protobuf__DescriptorProto Message;
typedef Google__Protobuf__FieldDescriptorProto MessageField;

static const Field change_fields[] = {
	{"_CHANGE_TYPE", FIELD_STRING},
	{"_CHANGE_SEQUENCE_NUMBER", FIELD_STRING},
};

static const Field staging_fields[] = {
	{BQ_MERGE_CHANGE, FIELD_STRING},
	{BQ_MERGE_SEQUENCE, FIELD_STRING},
};

static Message *describe_message(const char *name, const Binding *bindings, int count);

static Google__Protobuf__FieldDescriptorProto__Type
proto_type(FieldType type)
{
	switch (type)
	{
		case FIELD_BOOL:
			return PROTO(TYPE__TYPE_BOOL);
		case FIELD_DATE:
			return PROTO(TYPE__TYPE_INT32);
		case FIELD_INT64:
		case FIELD_TIMESTAMP:
			return PROTO(TYPE__TYPE_INT64);
		case FIELD_FLOAT64:
			return PROTO(TYPE__TYPE_DOUBLE);
		case FIELD_BYTES:
			return PROTO(TYPE__TYPE_BYTES);
		case FIELD_RECORD:
		case FIELD_RANGE:
			return PROTO(TYPE__TYPE_MESSAGE);
		default:
			return PROTO(TYPE__TYPE_STRING);
	}
}

/* A name for a field or a nested type that none of the columns has. */
static char *
spare_name(const char *stem, int number, const Binding *bindings, int count)
{
	char *name = psprintf("%s_%d", stem, number);

	for (int i = 0; i < count; i++)
	{
		if (bindings[i].field != NULL && pg_strcasecmp(name, bindings[i].field->name) == 0)
			return spare_name(psprintf("%sx", stem), number, bindings, count);
	}
	return name;
}

static void
describe_field(Message *message, const Binding *bindings, int count, int index)
{
	const Binding *binding = &bindings[index];
	MessageField *field = palloc(sizeof(MessageField));

	google__protobuf__field_descriptor_proto__init(field);
	field->name = (char *) binding->field->name;
	field->has_number = field->has_label = field->has_type = true;
	field->number = index + 1;
	field->label =
		binding->field->repeated ? PROTO(LABEL__LABEL_REPEATED) : PROTO(LABEL__LABEL_OPTIONAL);
	field->type = proto_type(binding->field->type);

	if (!bq_is_classic_name(field->name))
	{
		field->options = palloc(sizeof(Google__Protobuf__FieldOptions));
		google__protobuf__field_options__init(field->options);
		field->options->column_name = field->name;
		field->name = spare_name("column", field->number, bindings, count);
	}
	if (field->type == PROTO(TYPE__TYPE_MESSAGE))
	{
		field->type_name = spare_name("Record", field->number, bindings, count);
		message->nested_type[message->n_nested_type++] =
			describe_message(field->type_name, binding->members, binding->member_count);
	}
	message->field[message->n_field++] = field;
}

static Message *
describe_message(const char *name, const Binding *bindings, int count)
{
	Message *message = palloc(sizeof(Message));

	google__protobuf__descriptor_proto__init(message);
	message->name = (char *) name;
	message->field = palloc(sizeof(MessageField *) * count);
	message->nested_type = palloc(sizeof(Message *) * count);
	for (int i = 0; i < count; i++)
	{
		if (bindings[i].field != NULL)
			describe_field(message, bindings, count, i);
	}
	return message;
}

/* A table that was not created with the column goes without it. */
static Binding
bind_commit_time(const Field *remote)
{
	const Field *field = bq_find_field(remote, BQ_COMMIT_TIME);

	return (Binding){field != NULL && field->type == FIELD_TIMESTAMP && !field->repeated ? field
																						 : NULL};
}

/* Has the encoder take a NULL in each REQUIRED column that may be relaxed, and returns those. */
static Bitmapset *
admit_nulls(const Destination *destination, Binding *columns, const json_t *primary_key)
{
	Bitmapset *relaxable = NULL;

	for (int i = 0; i < destination->table->column_count; i++)
	{
		Field *field = unconstify(Field *, columns[i].field);

		if (field == NULL || !field->required || destination->table->columns[i].not_null ||
			table_is_key_column(destination->table, i) || bq_lists_name(primary_key, field->name))
			continue;
		field->required = false;
		relaxable = bms_add_member(relaxable, i);
	}
	return relaxable;
}

void
bq_learn(Destination *destination, Bytes facts)
{
	BigQuery *bigquery = destination->state;
	const json_t *learnt = json_own(json_loadb(facts.data, facts.len, 0, NULL));
	Field remote = bq_record_from_json(learnt);
	bool merges = json_is_true(json_object_get(learnt, "merge"));
	int count = destination->table->column_count;
	Binding *columns = palloc(sizeof(Binding) * (count + 1 + lengthof(change_fields)));
	StorageType(ProtoSchema) schema = STORAGE(PROTO_SCHEMA__INIT);

	if (destination->mode == WRITE_STAMPED)
		bq_set_method(destination, merges ? METHOD_MERGE : METHOD_UPSERT);
	for (int i = 0; i < count; i++)
		columns[i] =
			bq_bind(destination, i, bq_find_field(&remote, bigquery->natural.fields[i].name),
					FOR_WRITING, false);
	if (option_bool(destination->options, "relax_columns", true))
		bigquery->relaxable =
			admit_nulls(destination, columns, json_object_get(learnt, "primary_key"));
	if (count < bigquery->written.field_count)
		columns[count++] = bind_commit_time(&remote);
	for (size_t i = 0; destination->mode == WRITE_STAMPED && i < lengthof(change_fields); i++)
		columns[count++] = (Binding){.field = merges ? &staging_fields[i] : &change_fields[i]};

	schema.proto_descriptor = describe_message("Row", columns, count);
	bigquery->writer_schema = rpc_pack(&schema.base);
	bigquery->columns = columns;
	bigquery->facts = facts;
}
