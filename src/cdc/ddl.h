/*
 * ddl.h
 *	  Leaving a trace of DDL that could be undone before a subscription's sender has seen it.
 */
#ifndef GCSINK_DDL_H
#define GCSINK_DDL_H

extern void ddl_register_hook(void);

/* Are there any for the subscription? */
extern bool ddl_has_traces(int32 subscription);

/* Removes them, and makes their partitions count as relisted. */
extern void ddl_take_traces(int32 subscription);

#endif
