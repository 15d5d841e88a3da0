/*
 * filter_plan.c
 *	  Recognizing the conditions of a query that can be offered to a sink.
 *
 * The planner has already pushed NOT down to the comparisons.
 */
#include "postgres.h"

#include "access/stratnum.h"
#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "parser/parse_coerce.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/pg_locale.h"
#include "utils/typcache.h"

#include "compat.h"
#include "fdw/fdw.h"
#include "fdw/filter.h"

typedef struct Matcher
{
	PlannerInfo *root;
	const RelOptInfo *relation;
	FilterPlan plan;
} Matcher;

static List *match_clause(Matcher *matcher, Node *clause);

static bool
is_integer(Oid type)
{
	return type == INT2OID || type == INT4OID || type == INT8OID;
}

static bool
is_float(Oid type)
{
	return type == FLOAT4OID || type == FLOAT8OID;
}

static bool
is_text(Oid type)
{
	return type == TEXTOID || type == VARCHAROID;
}

bool
type_has_plain_equality(Oid type, Oid collation)
{
	type = getBaseType(type);
	if (is_text(type))
		return OidIsValid(collation) && get_collation_isdeterministic(collation);
	return is_integer(type) || is_float(type) || type == NUMERICOID || type == BOOLOID ||
		   type == BYTEAOID || type == UUIDOID || type == DATEOID || type == TIMEOID ||
		   type == TIMESTAMPOID || type == TIMESTAMPTZOID || type_is_enum(type);
}

bool
type_has_plain_order(Oid type, Oid collation)
{
	int encoding = GetDatabaseEncoding();

	type = getBaseType(type);
	if (!type_has_plain_equality(type, collation) || type_is_enum(type))
		return false;
	return !is_text(type) ||
		   (collation_sorts_by_bytes(collation) &&
			(encoding == PG_UTF8 || encoding == PG_LATIN1 || encoding == PG_SQL_ASCII));
}

int
operator_strategy(Oid comparator, Oid type)
{
	Oid base = getBaseType(type);
	Oid left;
	Oid right;

	op_input_types(comparator, &left, &right);
	if (left != right && !is_integer(base) && !is_float(base))
		return 0;
	if (left == NAMEOID)
		return 0;
	return get_op_opfamily_strategy(comparator,
									lookup_type_cache(base, TYPECACHE_BTREE_OPFAMILY)->btree_opf);
}

Var *
plain_column(Node *expression, const RelOptInfo *relation)
{
	Var *column;

	while (IsA(expression, RelabelType))
		expression = (Node *) castNode(RelabelType, expression)->arg;
	column = (Var *) expression;
	return IsA(expression, Var) && column->varno == relation->relid && column->varlevelsup == 0 &&
				   column->varattno > 0
			   ? column
			   : NULL;
}

/* Of a key column of type char(n); -1 for any other. */
static int32
padded_key_typmod(const Matcher *matcher, const Var *column)
{
	const RelationInfo *info = matcher->relation->fdw_private;
	int32 typmod = column->vartypmod;

	return list_member_int(info->key, column->varattno) &&
				   getBaseTypeAndTypmod(column->vartype, &typmod) == BPCHAROID
			   ? typmod
			   : -1;
}

/* Each of the match functions returns a planned condition, or NIL. */
static List *
match_operand(Matcher *matcher, Test test, const Var *column, Node *operand, OperandShape shape)
{
	int position = list_length(matcher->plan.operands);
	int32 length = padded_key_typmod(matcher, column);

	if (test == 0 ||
		bms_is_member((int) matcher->relation->relid, pull_varnos(matcher->root, operand)) ||
		contain_volatile_functions(operand) || contain_subplans(operand))
		return NIL;

	/* The cast pads a value as the key is padded.  It may also cut one, which then is no match. */
	if (length >= 0)
	{
		Oid type = shape == OPERAND_ARRAY ? BPCHARARRAYOID : BPCHAROID;

		operand = eval_const_expressions(
			matcher->root, coerce_to_target_type(NULL, operand, exprType(operand), type, length,
												 COERCION_EXPLICIT, COERCE_EXPLICIT_CAST, -1));
		matcher->plan.is_complete = false;
	}
	matcher->plan.operands = lappend(matcher->plan.operands, copyObject(operand));
	return list_make2(list_make5_int(test, column->varattno, position, shape, length >= 0), NIL);
}

/* The test that "column operator operand" makes, or 0. */
static Test
comparison_test(const Matcher *matcher, const Var *column, Oid comparator, Oid collation)
{
	Oid negator = get_negator(comparator);
	int strategy;

	if (padded_key_typmod(matcher, column) >= 0 && get_opcode(comparator) == F_BPCHAREQ &&
		type_has_plain_equality(TEXTOID, collation))
		return TEST_ONE_OF;
	if (!type_has_plain_equality(column->vartype, collation))
		return 0;
	strategy = operator_strategy(comparator, column->vartype);
	if (strategy == 0 && OidIsValid(negator) &&
		operator_strategy(negator, column->vartype) == BTEqualStrategyNumber)
		return TEST_NONE_OF;
	if (strategy == BTEqualStrategyNumber || type_has_plain_order(column->vartype, collation))
		return (Test) strategy;
	return 0;
}

static List *
match_prefix(Matcher *matcher, Oid function, List *arguments, Oid collation)
{
	Var *column;

	if (function != F_TEXTLIKE && function != F_STARTS_WITH)
		return NIL;
	column = plain_column(linitial(arguments), matcher->relation);
	if (column == NULL || !is_text(getBaseType(column->vartype)) ||
		!type_has_plain_equality(column->vartype, collation))
		return NIL;
	return match_operand(matcher, TEST_STARTS_WITH, column, lsecond(arguments),
						 function == F_TEXTLIKE ? OPERAND_PATTERN : OPERAND_VALUE);
}

static List *
match_operator(Matcher *matcher, const OpExpr *clause)
{
	List *condition =
		match_prefix(matcher, get_opcode(clause->opno), clause->args, clause->inputcollid);

	for (int side = 0; side < 2 && condition == NIL && list_length(clause->args) == 2; side++)
	{
		Var *column = plain_column(list_nth(clause->args, side), matcher->relation);
		Oid comparator = side == 0 ? clause->opno : get_commutator(clause->opno);

		if (column != NULL && OidIsValid(comparator))
			condition = match_operand(
				matcher, comparison_test(matcher, column, comparator, clause->inputcollid), column,
				list_nth(clause->args, 1 - side), OPERAND_VALUE);
	}
	return condition;
}

static List *
match_list(Matcher *matcher, const ScalarArrayOpExpr *clause)
{
	Var *column = plain_column(linitial(clause->args), matcher->relation);
	Test test = clause->useOr ? TEST_ONE_OF : TEST_NONE_OF;

	if (column == NULL ||
		comparison_test(matcher, column, clause->opno, clause->inputcollid) != test)
		return NIL;
	return match_operand(matcher, test, column, lsecond(clause->args), OPERAND_ARRAY);
}

static List *
match_null_test(Matcher *matcher, const NullTest *clause)
{
	Var *column = plain_column((Node *) clause->arg, matcher->relation);
	Test test = clause->nulltesttype == IS_NULL ? TEST_IS_NULL : TEST_IS_NOT_NULL;

	if (column == NULL || clause->argisrow)
		return NIL;
	return list_make2(list_make4_int(test, column->varattno, -1, OPERAND_VALUE), NIL);
}

static List *
match_boolean(Matcher *matcher, Node *expression, bool value)
{
	Var *column = plain_column(expression, matcher->relation);

	if (column == NULL || getBaseType(column->vartype) != BOOLOID)
		return NIL;
	return match_operand(matcher, TEST_ONE_OF, column, makeBoolConst(value, false), OPERAND_VALUE);
}

static List *
match_junction(Matcher *matcher, const BoolExpr *clause)
{
	int operand_count = list_length(matcher->plan.operands);
	List *parts = NIL;
	ListCell *cell;

	if (clause->boolop == NOT_EXPR)
		return match_boolean(matcher, linitial(clause->args), false);
	foreach (cell, clause->args)
	{
		List *part = match_clause(matcher, lfirst(cell));

		if (part != NIL)
			parts = lappend(parts, part);
		else if (clause->boolop == OR_EXPR)
		{
			matcher->plan.operands = list_truncate(matcher->plan.operands, operand_count);
			return NIL;
		}
	}
	if (parts == NIL)
		return NIL;
	return list_make2(
		list_make4_int(clause->boolop == OR_EXPR ? TEST_OR : TEST_AND, 0, -1, OPERAND_VALUE),
		parts);
}

static List *
match_clause(Matcher *matcher, Node *clause)
{
	List *condition;

	check_stack_depth();
	if (IsA(clause, OpExpr))
		condition = match_operator(matcher, (OpExpr *) clause);
	else if (IsA(clause, ScalarArrayOpExpr))
		condition = match_list(matcher, (ScalarArrayOpExpr *) clause);
	else if (IsA(clause, NullTest))
		condition = match_null_test(matcher, (NullTest *) clause);
	else if (IsA(clause, BoolExpr))
		condition = match_junction(matcher, (BoolExpr *) clause);
	else if (IsA(clause, FuncExpr))
		condition = match_prefix(matcher, ((FuncExpr *) clause)->funcid,
								 ((FuncExpr *) clause)->args, ((FuncExpr *) clause)->inputcollid);
	else
		condition = match_boolean(matcher, clause, true);
	matcher->plan.is_complete &= condition != NIL;
	return condition;
}

FilterPlan
filter_plan(PlannerInfo *root, const RelOptInfo *relation, List *restrictions)
{
	Matcher matcher = {root, relation, {.is_complete = true}};
	ListCell *cell;

	foreach (cell, restrictions)
	{
		List *condition = match_clause(&matcher, (Node *) lfirst_node(RestrictInfo, cell)->clause);

		if (condition != NIL)
			matcher.plan.conditions = lappend(matcher.plan.conditions, condition);
	}
	return matcher.plan;
}
