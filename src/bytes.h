/*
 * bytes.h
 *	  A view of bytes that somebody else owns.
 */
#ifndef GCSINK_BYTES_H
#define GCSINK_BYTES_H

#include "common/hashfn.h"
#include "lib/stringinfo.h"
#include "parser/scansup.h"

typedef struct Bytes
{
	const char *data;
	size_t len;
} Bytes;

static inline Bytes
bytes_make(const void *data, size_t len)
{
	return (Bytes){data, len};
}

static inline Bytes
bytes_of_string(const char *string)
{
	return bytes_make(string, strlen(string));
}

static inline Bytes
bytes_of_buffer(const StringInfoData *buffer)
{
	return bytes_make(buffer->data, buffer->len);
}

static inline bool
bytes_equal(Bytes a, Bytes b)
{
	return a.len == b.len && (a.len == 0 || memcmp(a.data, b.data, a.len) == 0);
}

/* As unsigned bytes, with a prefix first. */
static inline int
bytes_compare(Bytes a, Bytes b)
{
	int order = a.len > 0 && b.len > 0 ? memcmp(a.data, b.data, Min(a.len, b.len)) : 0;

	return order != 0 ? order : (a.len > b.len) - (a.len < b.len);
}

/* Without the white space around it. */
static inline Bytes
bytes_trim(Bytes text)
{
	while (text.len > 0 && scanner_isspace(text.data[0]))
		text = bytes_make(text.data + 1, text.len - 1);
	while (text.len > 0 && scanner_isspace(text.data[text.len - 1]))
		text.len--;
	return text;
}

/* The same in every release of PostgreSQL, whose hash partitions depend on that too. */
static inline uint64
bytes_hash(Bytes bytes, uint64 seed)
{
	return hash_bytes_extended((const unsigned char *) bytes.data, (int) bytes.len, seed);
}

/* A copy in the current memory context, followed by a NUL that len does not count. */
static inline Bytes
bytes_copy(Bytes bytes)
{
	char *copy = palloc(bytes.len + 1);

	if (bytes.len > 0)
		memcpy(copy, bytes.data, bytes.len);
	copy[bytes.len] = '\0';
	return bytes_make(copy, bytes.len);
}

/* Frees palloc'd bytes, if there are any, and leaves none. */
static inline void
bytes_free(Bytes *bytes)
{
	if (bytes->data != NULL)
		pfree(unconstify(char *, bytes->data));
	*bytes = (Bytes){0};
}

#endif
