/*
 * rejected.h
 *	  Rejected changes, as those who retry them see them.
 */
#ifndef GCSINK_REJECTED_H
#define GCSINK_REJECTED_H

#include "delivery/writer.h"

/* What gcsink.rejections.key_hash holds for this row; 0 if it has no whole key. */
extern int64 rejection_key(const TableDesc *table, const Value *row);

/* Sets the change aside, as part of the current transaction. */
extern void rejection_store(const WriterSpec *spec, const Layout *layout, const Record *record,
							Stamp stamp, const char *reason);

#endif
