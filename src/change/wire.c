/*
 * wire.c
 *	  The parts of wire.h that are too rare to inline.
 */
#include "postgres.h"

#include "change/wire.h"

void
wire_malformed(void)
{
	ereport(ERROR, errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("malformed protobuf message"));
}

/* The length needs more or fewer bytes than the room that was left for it. */
void
wire_fit_length(StringInfo out, int start, int room)
{
	char prefix[WIRE_MAX_VARINT];
	int length = out->len - start;
	int extra = (int) (wire_put_varint(prefix, length) - prefix) - room;

	wire_reserve(out, WIRE_MAX_VARINT);
	memmove(out->data + start + extra, out->data + start, length);
	memcpy(out->data + start - room, prefix, extra + room);
	out->len += extra;
}

int
wire_count_fields(Bytes message, uint32 number)
{
	WireField field;
	int count = 0;

	while (wire_read_field(&message, &field))
		count += field.number == number;
	return count;
}
