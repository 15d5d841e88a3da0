/*
 * compat.h
 *	  Every difference between the supported PostgreSQL majors, 15 to 18.
 */
#ifndef GCSINK_COMPAT_H
#define GCSINK_COMPAT_H

#include "fmgr.h"

#if PG_VERSION_NUM < 150000
#error "gcsink needs PostgreSQL 15 or later"
#endif

#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#else
/* Symbols are hidden by default, as they are from 16 on. */
#undef PGDLLEXPORT
#define PGDLLEXPORT __attribute__((visibility("default")))
#endif

#if PG_VERSION_NUM < 170000
/* Extensions cannot name their wait events. */
#define WaitEventExtensionNew(name) PG_WAIT_EXTENSION
#endif

/* It belongs to no transaction, so its maker must free it. */
#if PG_VERSION_NUM >= 170000
#define create_wait_event_set(count) CreateWaitEventSet(NULL, count)
#else
#define create_wait_event_set(count) CreateWaitEventSet(CurrentMemoryContext, count)
#endif

/* A JSON lexer that leaves escapes as they are. */
#if PG_VERSION_NUM >= 170000
#define json_lexer_make(text, length, encoding) \
	makeJsonLexContextCstringLen(NULL, text, length, encoding, false)
#else
#define json_lexer_make(text, length, encoding) \
	makeJsonLexContextCstringLen(text, length, encoding, false)
#endif

#define gcsink_noreturn __attribute__((noreturn))

/* Heads the definition of a function that SQL calls.  On 15 the symbol must be exported by hand. */
#define GCSINK_SQL_FUNCTION(name) \
	extern PGDLLEXPORT Datum name(PG_FUNCTION_ARGS); \
	PG_FUNCTION_INFO_V1(name); \
	Datum name(PG_FUNCTION_ARGS)

#if PG_VERSION_NUM < 160000
#define schema_aclcheck(id, role) pg_namespace_aclcheck(id, role, ACL_USAGE)
#define server_aclcheck(id, role) pg_foreign_server_aclcheck(id, role, ACL_USAGE)
#define tuplesort_copy_datum(sort, datum, isnull) \
	tuplesort_getdatum(sort, true, datum, isnull, NULL)
#define scan_check_as_user(plan, position, estate) exec_rt_fetch(position, estate)->checkAsUser
#define result_check_as_user(result, estate) \
	exec_rt_fetch((result)->ri_RangeTableIndex != 0 \
					  ? (result)->ri_RangeTableIndex \
					  : (result)->ri_RootResultRelInfo->ri_RangeTableIndex, \
				  estate) \
		->checkAsUser
#else
#define schema_aclcheck(id, role) object_aclcheck(NamespaceRelationId, id, role, ACL_USAGE)
#define server_aclcheck(id, role) object_aclcheck(ForeignServerRelationId, id, role, ACL_USAGE)
#define tuplesort_copy_datum(sort, datum, isnull) \
	tuplesort_getdatum(sort, true, true, datum, isnull, NULL)
#define scan_check_as_user(plan, position, estate) (plan)->checkAsUser
#define result_check_as_user(result, estate) ExecGetResultRelCheckAsUser(result, estate)
#endif

#if PG_VERSION_NUM < 170000
#define INTERVAL_NOT_FINITE(interval) false
#define MyProcNumber (MyProc->pgprocno)
#define create_plain_foreignscan_path(root, rel, rows, startup, total, outer) \
	create_foreignscan_path(root, rel, NULL, rows, startup, total, NIL, outer, NULL, NIL)
#define create_plain_foreign_upper_path(root, rel, rows, startup, total, child, private) \
	create_foreign_upper_path(root, rel, (rel)->reltarget, rows, startup, total, NIL, child, \
							  private)
#elif PG_VERSION_NUM < 180000
#define create_plain_foreignscan_path(root, rel, rows, startup, total, outer) \
	create_foreignscan_path(root, rel, NULL, rows, startup, total, NIL, outer, NULL, NIL, NIL)
#define create_plain_foreign_upper_path(root, rel, rows, startup, total, child, private) \
	create_foreign_upper_path(root, rel, (rel)->reltarget, rows, startup, total, NIL, child, NIL, \
							  private)
#else
#define create_plain_foreignscan_path(root, rel, rows, startup, total, outer) \
	create_foreignscan_path(root, rel, NULL, rows, 0, startup, total, NIL, outer, NULL, NIL, NIL)
#define create_plain_foreign_upper_path(root, rel, rows, startup, total, child, private) \
	create_foreign_upper_path(root, rel, (rel)->reltarget, rows, 0, startup, total, NIL, child, \
							  NIL, private)
#endif

/* Only for files that use EXPLAIN, since these bring in the names of all plan nodes. */
#if PG_VERSION_NUM >= 180000 && defined(EXPLAIN_H)
#include "commands/explain_format.h"
#include "commands/explain_state.h"
#endif

#if PG_VERSION_NUM < 180000
#define collation_sorts_by_bytes(collation) lc_collate_is_c(collation)
#else
#define collation_sorts_by_bytes(collation) pg_newlocale_from_collation(collation)->collate_is_c
#endif

#if PG_VERSION_NUM >= 180000
#define attribute_is_virtual(attribute) ((attribute)->attgenerated == ATTRIBUTE_GENERATED_VIRTUAL)
#else
#define attribute_is_virtual(attribute) false
#endif

#if PG_VERSION_NUM < 170000
#define lock_held_by_me(tag, mode) LockHeldByMe(tag, mode)
#define decoded_tuple(buffer) ((buffer) != NULL ? &(buffer)->tuple : NULL)
#define log_plain_message(prefix) LogLogicalMessage(prefix, "", 0, false)
#define slot_create_ephemeral(name) ReplicationSlotCreate(name, true, RS_EPHEMERAL, false)
#define standbys_have(lsn) true
#else
#define lock_held_by_me(tag, mode) LockHeldByMe(tag, mode, false)
#define decoded_tuple(tuple) (tuple)
#define log_plain_message(prefix) LogLogicalMessage(prefix, "", 0, false, false)

/* A failover slot, and whether those in synchronized_standby_slots have got so far. */
#define slot_create_ephemeral(name) \
	ReplicationSlotCreate(name, true, RS_EPHEMERAL, false, true, false)
#define standbys_have(lsn) StandbySlotsHaveCaughtup(lsn, DEBUG1)
#endif

#if PG_VERSION_NUM < 180000
#define slot_acquire(name) ReplicationSlotAcquire(name, true)
#else
#define slot_acquire(name) ReplicationSlotAcquire(name, true, true)
#endif

/* TRUNCATE of a table that is locked already, with no record for logical decoding. */
#if PG_VERSION_NUM >= 160000
#define truncate_unpublished(table) \
	ExecuteTruncateGuts(list_make1(table), list_make1_oid(RelationGetRelid(table)), NIL, \
						DROP_RESTRICT, false, false)
#else
#define truncate_unpublished(table) \
	ExecuteTruncateGuts(list_make1(table), list_make1_oid(RelationGetRelid(table)), NIL, \
						DROP_RESTRICT, false)
#endif

#if PG_VERSION_NUM >= 180000
#define vacuum_may_truncate(options) \
	((options) != NULL && (options)->vacuum_truncate_set ? (options)->vacuum_truncate \
														 : vacuum_truncate)
#else
#define vacuum_may_truncate(options) ((options) == NULL || (options)->vacuum_truncate)
#endif

#endif
