/*
 * path.h
 *	  The path of an entity's key, and the texts that stand for one.
 *
 * A path is the path fields of a Key, end to end.  Its readers skip a Key's other fields. Functions
 * that return a string give NULL, or else a sentence that says what is wrong.
 */
#ifndef GCSINK_DATASTORE_PATH_H
#define GCSINK_DATASTORE_PATH_H

#include "change/wire.h"
#include "sinks/datastore/fields.h"

/* For a kind and for the name in a key. */
#define MAX_NAME_BYTES 1500
#define MAX_PATH_DEPTH 100

typedef struct PathElement
{
	Bytes kind;
	Bytes name; /* empty if it has an id */
	int64 id;
} PathElement;

typedef struct Partition
{
	Bytes project;
	Bytes database;
	Bytes namespace_id;
} Partition;

/* Does the name match __.*__, which Datastore keeps for itself? */
static inline bool
datastore_is_reserved(Bytes name)
{
	return name.len >= 4 && memcmp(name.data, "__", 2) == 0 &&
		   memcmp(name.data + name.len - 2, "__", 2) == 0;
}

/* Is it made of ASCII letters, digits and underscores, with no digit first? */
extern bool datastore_is_identifier(Bytes name);

/* For a kind, and for the name in a key. */
extern bool datastore_is_valid_name(Bytes name);

extern Bytes partition_encode(Partition partition);
extern Partition partition_of_key(Bytes key);
extern bool partition_equal(Partition a, Partition b);

extern void path_append(StringInfo out, PathElement element);
extern const char *path_append_checked(StringInfo out, PathElement element);

/* Takes the first element off the path.  False if there is none. */
extern bool path_next(Bytes *path, PathElement *element);
extern PathElement path_last(Bytes path);
extern Bytes path_parent(Bytes path);

/* Takes the ancestor's elements off the path.  False if it does not start with them. */
extern bool path_skip_ancestor(Bytes *path, Bytes ancestor);

/* In Datastore's order: element by element, ids before names, and a parent before its children. */
extern int path_compare(Bytes a, Bytes b);

/* A copy of the path in an EntityResult. */
extern Bytes path_of_result(Bytes result);

/* As Datastore counts it toward the size of a key. */
extern size_t path_size(Bytes path);

/* key_literal.c: key(Country, 'USA', User, 1).  Printing is false if that would not read back. */
extern const char *key_literal_parse(Bytes text, StringInfo path);
extern bool key_literal_print(Bytes path, StringInfo out);
extern char *key_literal_for_message(Bytes path);

/* A signed decimal number of 64 bits, and nothing else. */
extern bool key_text_to_id(Bytes text, int64 *id);

/* key_urlsafe.c.  Parsing takes the Java and the App Engine form; printing gives the former. */
extern const char *key_urlsafe_parse(Bytes text, Partition *partition, StringInfo path);
extern void key_urlsafe_print(Partition partition, Bytes path, StringInfo out);

/* The last field with this number, or one that is all zero. */
static inline WireField
datastore_field(Bytes message, uint32 number)
{
	WireField found = {0};
	WireField field;

	while (wire_read_field(&message, &field))
	{
		if (field.number == number)
			found = field;
	}
	return found;
}

#endif
