/*
 * key_literal.c
 *	  A path as in key(Country, 'USA', User, 1).
 *
 * This is CDAP's notation, which splits at every comma and has no escapes.  A text that CDAP would
 * take for another key than it seems to name is refused.
 */
#include "postgres.h"

#include "sinks/datastore/path.h"
#include "transport/status.h"

#define KEYWORD "key"
#define SHAPE_RULE \
	"A key literal is kinds and identifiers in pairs, as in key(Country, 'USA', User, 1)."

static bool
contains(Bytes text, char c)
{
	return text.len > 0 && memchr(text.data, c, text.len) != NULL;
}

bool
key_text_to_id(Bytes text, int64 *id)
{
	const char *start = bytes_copy(text).data;
	char *end;

	errno = 0;
	*id = strtoi64(start, &end, 10);
	return errno == 0 && text.len > 0 && end == start + text.len;
}

/* Drops the marks at both ends of the text, if it has them. */
static bool
unwrap(Bytes *text, char opening, char closing)
{
	if (text->len < 2 || text->data[0] != opening || text->data[text->len - 1] != closing)
		return false;
	*text = bytes_make(text->data + 1, text->len - 2);
	return true;
}

static Bytes
take_piece(Bytes *rest)
{
	const char *comma = memchr(rest->data, ',', rest->len);
	Bytes piece = wire_read_raw(rest, comma != NULL ? (size_t) (comma - rest->data) : rest->len);

	wire_read_raw(rest, comma != NULL ? 1 : 0);
	return bytes_trim(piece);
}

const char *
key_literal_parse(Bytes text, StringInfo path)
{
	const char *problem = NULL;

	text = bytes_trim(text);
	if (text.len < strlen(KEYWORD) || pg_strncasecmp(text.data, KEYWORD, strlen(KEYWORD)) != 0)
		return SHAPE_RULE;
	wire_read_raw(&text, strlen(KEYWORD));
	text = bytes_trim(text);
	if (!unwrap(&text, '(', ')'))
		return SHAPE_RULE;

	text = bytes_trim(text);
	for (int depth = 0; problem == NULL && (depth == 0 || text.len > 0); depth++)
	{
		PathElement element = {take_piece(&text)};
		Bytes identifier = take_piece(&text);

		if (depth == MAX_PATH_DEPTH)
			return "A key has at most 100 kinds.";
		if (identifier.len == 0)
			return SHAPE_RULE;
		unwrap(&element.kind, '`', '`');
		if (contains(element.kind, '`'))
			return "A kind in a key literal cannot contain a backtick or a comma.";
		if (unwrap(&identifier, '\'', '\''))
			element.name = identifier;
		if (contains(identifier, '\''))
			return "A name in a key literal cannot contain a quote or a comma.";
		if (element.name.data == NULL && !key_text_to_id(identifier, &element.id))
			return "An identifier in a key literal is a name in single quotes, or a 64-bit number.";
		problem = path_append_checked(path, element);
	}
	return problem;
}

static void
print_wrapped(StringInfo out, Bytes text, const char *mark)
{
	appendStringInfoString(out, mark);
	wire_write_raw(out, text);
	appendStringInfoString(out, mark);
}

bool
key_literal_print(Bytes path, StringInfo out)
{
	const char *separator = "";
	bool reads_back = true;
	PathElement element;

	appendStringInfoString(out, KEYWORD "(");
	while (path_next(&path, &element))
	{
		appendStringInfoString(out, separator);
		separator = ", ";
		print_wrapped(out, element.kind, datastore_is_identifier(element.kind) ? "" : "`");
		appendStringInfoString(out, separator);
		if (element.name.len > 0)
			print_wrapped(out, element.name, "'");
		else
			appendStringInfo(out, INT64_FORMAT, element.id);
		reads_back &= !contains(element.kind, '`') && !contains(element.kind, ',') &&
					  !contains(element.name, '\'') && !contains(element.name, ',');
	}
	appendStringInfoChar(out, ')');
	return reads_back;
}

char *
key_literal_for_message(Bytes path)
{
	StringInfoData text;

	initStringInfo(&text);
	key_literal_print(path, &text);
	return remote_text(bytes_of_buffer(&text));
}
