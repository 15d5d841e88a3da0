/*
 * claims.h
 *	  Whether the keys that a statement gives to rows are free.
 *
 * Rows are values in the table's columns, and keys their encodings.  Every key gets locked.
 */
#ifndef GCSINK_CLAIMS_H
#define GCSINK_CLAIMS_H

#include "fdw/target.h"

/* How many keys are looked up together. */
#define CLAIM_BATCH_ROWS 1000

typedef struct Claims Claims;

/* is_alone is false if other parts of the statement may write too.  Uses the current context. */
extern Claims *claims_begin(const Target *target, bool is_alone);

/* Looks up the keys of rows, for which claims_is_free() will then make no call. */
extern void claims_foresee(Claims *claims, List *rows);

/* Would claims_foresee() have nothing to look up for this row? */
extern bool claims_has_foreseen(Claims *claims, const Value *row);

/* For a new row that claims_foresee() has been shown.  False if the key is taken. */
extern bool claims_is_free(Claims *claims, Value *row, Bytes key);
extern void claims_take(Claims *claims, Bytes key);

/* For a row whose key changes.  If the new one is taken, this or a later call raises. */
extern void claims_move(Claims *claims, Value *row, Bytes old_key, Bytes new_key);

/* Must be called before the statement ends. */
extern void claims_end(Claims *claims);

#endif
