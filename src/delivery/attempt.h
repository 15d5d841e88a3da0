/*
 * attempt.h
 *	  Running a step whose error the caller deals with.
 */
#ifndef GCSINK_ATTEMPT_H
#define GCSINK_ATTEMPT_H

/*
 * Runs it in a subtransaction, and in the current memory context.  Returns NULL, or else its error
 * after undoing what it did.  The caller must throw again what it does not expect, such as a
 * cancel.
 */
extern ErrorData *attempt(void (*step)(void *), void *argument);

/* In PG_CATCH().  Switches to the context, and takes the error over as a copy there. */
extern ErrorData *take_error(MemoryContext context);

#endif
