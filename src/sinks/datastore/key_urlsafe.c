/*
 * key_urlsafe.c
 *	  The two URL-safe forms of a key.
 *
 * Java's is the Key in protobuf's text format, form-encoded.  App Engine's is base64 of an older
 * message.  protobuf-c reads neither the text format nor that message's groups.
 */
#include "postgres.h"

#include "common/base64.h"

#include "sinks/datastore/path.h"

#define MALFORMED "The text is not a URL-safe key in the Java or the App Engine form."

/* Protobuf's text format writes each of these characters as a backslash and its letter. */
static const char escaped_characters[] = "\a\b\f\n\r\t\v\\'\"";
static const char escape_letters[] = "abfnrtv\\'\"";

/* Whole tags of App Engine's message. */
enum
{
	TAG_ELEMENT_START = 0x0B,
	TAG_ELEMENT_END = 0x0C,
	TAG_KIND = 0x12,
	TAG_ID = 0x18,
	TAG_NAME = 0x22,
	TAG_PROJECT = 0x6A,
	TAG_PATH = 0x72,
	TAG_NAMESPACE = 0xA2,
	TAG_DATABASE = 0xBA
};

/* After a problem, whatever is read is empty. */
typedef struct Parser
{
	Bytes rest;
	const char *problem;
	Partition *partition;
	StringInfo path;
	int depth;
} Parser;

static void
require(Parser *parser, bool condition)
{
	if (!condition && parser->problem == NULL)
		parser->problem = MALFORMED;
	if (parser->problem != NULL)
		parser->rest.len = 0;
}

static Bytes
take(Parser *parser, uint64 size)
{
	require(parser, size <= parser->rest.len);
	return wire_read_raw(&parser->rest, Min(size, parser->rest.len));
}

static uint8
take_byte(Parser *parser)
{
	Bytes byte = take(parser, 1);

	return byte.len > 0 ? (uint8) byte.data[0] : 0;
}

/* Takes so many digits of this base. */
static char
take_code(Parser *parser, int digits, int base)
{
	int code = 0;

	while (digits-- > 0)
	{
		int digit = pg_ascii_tolower(take_byte(parser));

		require(parser, base == 16 ? isxdigit(digit) : digit >= '0' && digit < '0' + base);
		code = code * base + (digit >= 'a' ? digit - 'a' + 10 : digit - '0');
	}
	require(parser, code <= PG_UINT8_MAX);
	return (char) code;
}

static void
add_element(Parser *parser, PathElement element)
{
	require(parser,
			++parser->depth <= MAX_PATH_DEPTH && (element.id == 0 || element.name.len == 0));
	if (parser->problem == NULL)
		parser->problem = path_append_checked(parser->path, element);
	require(parser, true);
}

static void
decode_form(Parser *parser)
{
	char *text = palloc(parser->rest.len);
	size_t length = 0;

	while (parser->rest.len > 0)
	{
		char c = (char) take_byte(parser);

		text[length++] = (char) (c == '%' ? take_code(parser, 2, 16) : c == '+' ? ' ' : c);
	}
	parser->rest = bytes_make(text, parser->problem == NULL ? length : 0);
}

/* Takes the token, if it comes next. */
static bool
accept_token(Parser *parser, const char *token)
{
	size_t length = strlen(token);

	parser->rest = bytes_trim(parser->rest);
	if (parser->rest.len < length || memcmp(parser->rest.data, token, length) != 0)
		return false;
	take(parser, length);
	return true;
}

static bool
accept_message(Parser *parser, const char *name)
{
	if (!accept_token(parser, name))
		return false;
	accept_token(parser, ":");
	require(parser, accept_token(parser, "{"));
	return true;
}

static char
take_escaped(Parser *parser)
{
	const char *letter = parser->rest.len == 0 ? NULL
											   : memchr(escape_letters, parser->rest.data[0],
														sizeof(escape_letters) - 1);

	if (letter == NULL)
		return take_code(parser, 3, 8);
	take(parser, 1);
	return escaped_characters[letter - escape_letters];
}

static bool
accept_string(Parser *parser, const char *name, Bytes *value)
{
	StringInfoData text;
	char c;

	if (!accept_token(parser, name))
		return false;
	require(parser, value->data == NULL && accept_token(parser, ":") && accept_token(parser, "\""));
	initStringInfo(&text);
	while ((c = (char) take_byte(parser)) != '"' && parser->problem == NULL)
		appendStringInfoChar(&text, (char) (c == '\\' ? take_escaped(parser) : c));
	*value = bytes_of_buffer(&text);
	return true;
}

static bool
accept_id(Parser *parser, int64 *id)
{
	size_t length = 0;

	if (!accept_token(parser, "id"))
		return false;
	require(parser, *id == 0 && accept_token(parser, ":"));
	parser->rest = bytes_trim(parser->rest);
	while (length < parser->rest.len &&
		   (parser->rest.data[length] == '-' || isdigit((uint8) parser->rest.data[length])))
		length++;
	require(parser, key_text_to_id(take(parser, length), id));
	return true;
}

static void
parse_java_form(Parser *parser)
{
	Partition *partition = parser->partition;

	decode_form(parser);
	for (;;)
	{
		PathElement element = {0};

		if (accept_message(parser, "partition_id"))
		{
			while (accept_string(parser, "project_id", &partition->project) ||
				   accept_string(parser, "database_id", &partition->database) ||
				   accept_string(parser, "namespace_id", &partition->namespace_id))
				;
			require(parser, accept_token(parser, "}"));
		}
		else if (accept_message(parser, "path"))
		{
			while (accept_string(parser, "kind", &element.kind) ||
				   accept_string(parser, "name", &element.name) || accept_id(parser, &element.id))
				;
			require(parser, accept_token(parser, "}"));
			add_element(parser, element);
		}
		else
			break;
	}
}

/* The wire reader would raise, and a bad key must only refuse its row. */
static uint64
take_varint(Parser *parser)
{
	uint64 value = 0;
	uint8 byte = 0x80;

	for (int shift = 0; byte >= 0x80 && shift < 64; shift += 7)
	{
		byte = take_byte(parser);
		value |= (uint64) (byte & 0x7F) << shift;
	}
	require(parser, byte < 0x80);
	return value;
}

static void
decode_base64(Parser *parser)
{
	StringInfoData text;
	void *bytes;
	int length;

	initStringInfo(&text);
	while (parser->rest.len > 0)
	{
		char c = (char) take_byte(parser);

		appendStringInfoChar(&text, (char) (c == '-' ? '+' : c == '_' ? '/' : c));
	}
	while (text.len % 4 != 0)
		appendStringInfoChar(&text, '=');
	bytes = palloc(text.len);
	length = pg_b64_decode(text.data, text.len, bytes, text.len);
	parser->rest = bytes_make(bytes, Max(length, 0));
}

static void
parse_app_engine_path(Parser *parser)
{
	while (parser->rest.len > 0)
	{
		PathElement element = {0};
		uint64 tag;

		require(parser, take_varint(parser) == TAG_ELEMENT_START);
		while ((tag = take_varint(parser)) == TAG_KIND || tag == TAG_NAME || tag == TAG_ID)
		{
			if (tag == TAG_ID)
				element.id = (int64) take_varint(parser);
			else
				*(tag == TAG_KIND ? &element.kind : &element.name) =
					take(parser, take_varint(parser));
		}
		require(parser, tag == TAG_ELEMENT_END);
		add_element(parser, element);
	}
}

static void
parse_app_engine_form(Parser *parser)
{
	Partition *partition = parser->partition;
	Bytes path = {"", 0};
	const char *tilde;

	decode_base64(parser);
	while (parser->rest.len > 0)
	{
		uint64 tag = take_varint(parser);
		Bytes value = take(parser, take_varint(parser));

		if (tag == TAG_PROJECT)
			partition->project = value;
		else if (tag == TAG_NAMESPACE)
			partition->namespace_id = value;
		else if (tag == TAG_DATABASE)
			partition->database = value;
		else if (tag == TAG_PATH)
			path = value;
		else
			require(parser, false);
	}
	parser->rest = path;
	require(parser, partition->project.len > 0);
	if (parser->problem != NULL)
		return;
	parse_app_engine_path(parser);

	/* A prefix such as "s~" gives the project's location. */
	tilde = memchr(partition->project.data, '~', partition->project.len);
	if (tilde != NULL)
		wire_read_raw(&partition->project, tilde + 1 - partition->project.data);
}

/* The Java form always has a percent sign, and the other never. */
const char *
key_urlsafe_parse(Bytes text, Partition *partition, StringInfo path)
{
	Parser parser = {.rest = bytes_trim(text), .partition = partition, .path = path};

	*partition = (Partition){0};
	if (text.len > 0 && memchr(text.data, '%', text.len) != NULL)
		parse_java_form(&parser);
	else
		parse_app_engine_form(&parser);
	require(&parser, parser.rest.len == 0 && parser.depth > 0);
	return parser.problem;
}

static void
print_string(StringInfo out, const char *name, Bytes value)
{
	if (value.len == 0)
		return;
	appendStringInfo(out, "  %s: \"", name);
	for (size_t i = 0; i < value.len; i++)
	{
		uint8 c = (uint8) value.data[i];
		const char *special = memchr(escaped_characters, c, sizeof(escaped_characters) - 1);

		if (special != NULL)
			appendStringInfo(out, "\\%c", escape_letters[special - escaped_characters]);
		else if (c < ' ' || c > '~')
			appendStringInfo(out, "\\%03o", c);
		else
			appendStringInfoChar(out, (char) c);
	}
	appendStringInfoString(out, "\"\n");
}

void
key_urlsafe_print(Partition partition, Bytes path, StringInfo out)
{
	PathElement element;
	StringInfoData text;

	initStringInfo(&text);
	appendStringInfoString(&text, "partition_id {\n");
	print_string(&text, "project_id", partition.project);
	print_string(&text, "database_id", partition.database);
	print_string(&text, "namespace_id", partition.namespace_id);
	appendStringInfoString(&text, "}\n");
	while (path_next(&path, &element))
	{
		appendStringInfoString(&text, "path {\n");
		print_string(&text, "kind", element.kind);
		print_string(&text, "name", element.name);
		if (element.name.len == 0)
			appendStringInfo(&text, "  id: " INT64_FORMAT "\n", element.id);
		appendStringInfoString(&text, "}\n");
	}

	/* Java's form encoding, which differs from a URL's in the space, "*" and "~". */
	for (const char *c = text.data; *c != '\0'; c++)
	{
		if (isalnum((uint8) *c) || strchr(".-*_ ", *c) != NULL)
			appendStringInfoChar(out, (char) (*c == ' ' ? '+' : *c));
		else
			appendStringInfo(out, "%%%02X", *c);
	}
}
