/*
 * driver.c
 *	  Runs libFuzzer inside a single-user backend, which the parsers need for memory and errors.
 *
 * AddressSanitizer cannot see the chunks of a memory context.  So the linker sends gcsink's
 * allocations here, where each gets a poisoned tail.
 */
#include "postgres.h"

#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <time.h>

#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/varlena.h"

#include "parsers.h"

#define TAIL_BYTES 32
#define MAX_TAILS 4096

extern int LLVMFuzzerRunDriver(int *argc, char ***argv, int (*run)(const uint8_t *, size_t));

extern void *__real_palloc_extended(Size size, int flags);
extern void *__real_repalloc(void *pointer, Size size);
extern void __real_pfree(void *pointer);
extern void *__wrap_palloc(Size size);
extern void *__wrap_palloc0(Size size);
extern void *__wrap_palloc_extended(Size size, int flags);
extern void *__wrap_repalloc(void *pointer, Size size);
extern void __wrap_pfree(void *pointer);

static ParserTarget target;
static clock_t end;
static MemoryContext run_context;
static Bytes guarded[MAX_TAILS];
static int guarded_count;

static void *
guard(char *pointer, Size size)
{
	if (pointer != NULL && guarded_count < MAX_TAILS &&
		GetMemoryChunkContext(pointer) == run_context)
	{
		guarded[guarded_count++] = bytes_make(pointer, size);
		ASAN_POISON_MEMORY_REGION(pointer + size, TAIL_BYTES);
	}
	return pointer;
}

/* NULL stands for every chunk. */
static void
unguard(const void *pointer)
{
	for (int i = guarded_count - 1; i >= 0; i--)
	{
		if (pointer != NULL && guarded[i].data != pointer)
			continue;
		ASAN_UNPOISON_MEMORY_REGION(guarded[i].data + guarded[i].len, TAIL_BYTES);
		guarded[i] = guarded[--guarded_count];
	}
}

void *
__wrap_palloc_extended(Size size, int flags)
{
	return guard(__real_palloc_extended(size + TAIL_BYTES, flags), size);
}

void *
__wrap_palloc(Size size)
{
	return __wrap_palloc_extended(size, 0);
}

void *
__wrap_palloc0(Size size)
{
	return __wrap_palloc_extended(size, MCXT_ALLOC_ZERO);
}

void *
__wrap_repalloc(void *pointer, Size size)
{
	unguard(pointer);
	return guard(__real_repalloc(pointer, size + TAIL_BYTES), size);
}

void
__wrap_pfree(void *pointer)
{
	unguard(pointer);
	__real_pfree(pointer);
}

static int
run_input(const uint8_t *data, size_t size)
{
	MemoryContext caller = MemoryContextSwitchTo(run_context);

	PG_TRY();
	{
		StringInfoData out;

		initStringInfo(&out);
		target(bytes_make(data, size), &out);
	}
	PG_CATCH();
	{
		if (geterrcode() == ERRCODE_INTERNAL_ERROR)
		{
			EmitErrorReport();
			abort();
		}
		FlushErrorState();
	}
	PG_END_TRY();
	unguard(NULL);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(run_context);

	/* libFuzzer's own limit is on elapsed time, which says little on a busy machine. */
	if (clock() >= end)
		(void) raise(SIGUSR1);
	return 0;
}

/*
 * fuzz(target text, arguments text, cpu_seconds int), which ends the process.  Commas separate the
 * arguments.
 */
GCSINK_SQL_FUNCTION(fuzz)
{
	List *arguments;
	char **argv;
	int argc;

	target = parser_target(text_to_cstring(PG_GETARG_TEXT_PP(0)));
	SplitGUCList(psprintf("fuzz,%s", text_to_cstring(PG_GETARG_TEXT_PP(1))), ',', &arguments);
	argv = palloc0(sizeof(char *) * (list_length(arguments) + 1));
	for (argc = 0; argc < list_length(arguments); argc++)
		argv[argc] = list_nth(arguments, argc);
	run_context = AllocSetContextCreate(TopMemoryContext, "fuzzed input", ALLOCSET_DEFAULT_SIZES);

	/* libFuzzer leaves alone any signal that has a handler, and times inputs with the first. */
	(void) signal(SIGALRM, SIG_DFL);
	(void) signal(SIGINT, SIG_DFL);
	(void) signal(SIGTERM, SIG_DFL);
	(void) signal(SIGUSR1, SIG_DFL);
	end = clock() + PG_GETARG_INT32(2) * CLOCKS_PER_SEC;
	PG_RETURN_INT32(LLVMFuzzerRunDriver(&argc, &argv, run_input));
}
