"""Runs GoogleSQL statements on the catalog's tables."""

import contextlib
import dataclasses
import itertools

import duckdb
import sqlglot
from sqlglot import exp

from . import schema, sql_ddl, values
from .duck import Duck
from .errors import invalid, invalid_query, not_found, unmodelled
from .sql_parser import parse
from .sql_rewrite import Rewriter, coerce


@dataclasses.dataclass
class Context:
    """What a statement runs under. An unset location becomes that of its first table."""

    project: str
    default_dataset: dict = dataclasses.field(default_factory=dict)
    location: str | None = None
    parameters: dict = dataclasses.field(default_factory=dict)
    enclosing_views: tuple = ()
    is_stale: bool = False


@dataclasses.dataclass
class Outcome:
    statement_type: str
    fields: tuple = ()
    rows: list | None = None
    affected_rows: int | None = None


@contextlib.contextmanager
def _as_query_errors():
    try:
        yield
    except (duckdb.Error, sqlglot.errors.SqlglotError, *values.BAD_VALUE) as error:
        raise invalid_query(str(error).partition("\n\nLINE")[0]) from None


def _to_duckdb(tree):
    return tree.sql("duckdb", identify=True, unsupported_level=sqlglot.ErrorLevel.RAISE)


def _name_results(query):
    """Name the outermost columns as BigQuery does: as they were typed, or f0_, f1_ and so on."""
    query = query.unnest()
    if isinstance(query, exp.SetOperation):
        _name_results(query.this)
        return
    numbers = itertools.count()
    for item in list(query.selects):
        if not item.is_star and not isinstance(item, exp.Alias):
            name = item.name if isinstance(item, exp.Column | exp.Dot) else f"f{next(numbers)}_"
            alias = item.replace(exp.Alias(alias=exp.to_identifier(name)))
            alias.set("this", item)


class Sql:
    """Callers hold the catalog's lock."""

    def __init__(self, catalog):
        self.catalog = catalog
        self.duck = Duck()

    def execute(self, text, context):
        with _as_query_errors():
            statement = parse(text)
            match statement:
                case exp.Query():
                    sql, fields = self._prepare_query(statement, context)
                    return Outcome("SELECT", fields, self.duck.fetch(sql, fields))
                case exp.Insert() | exp.Update() | exp.Delete() | exp.Merge():
                    count = self._modify(statement, context)
                    return Outcome(statement.key.upper(), affected_rows=count)
                case exp.TruncateTable():
                    table = self._writable_table(statement.expressions[0], context)
                    count = len(table.rows)
                    table.replace_rows([])
                    return Outcome("TRUNCATE_TABLE", affected_rows=count)
                case exp.Create() | exp.Alter() | exp.Drop() if statement.kind in ("TABLE", "VIEW"):
                    self._define(statement, context)
                    return Outcome(f"{statement.key.upper()}_{statement.kind}")
        raise unmodelled(f"this statement, if it is valid: {text[:200]}")

    def view_fields(self, text, project):
        with _as_query_errors():
            return self._prepare_query(parse(text), Context(project))[1]

    def restrict(self, table, restriction):
        """The rows that meet a row_restriction of the Read API."""
        with _as_query_errors():
            condition = parse(restriction, exp.Condition)
            if condition.find(exp.Query, exp.AggFunc):
                raise invalid_query("A row_restriction cannot hold aggregates or subqueries")
            source = exp.table_(table.name, table.dataset.name, alias="__root__")
            query = exp.select("*").from_(source).where(condition, copy=False)
            self._translate(query, Context(table.dataset.project))
            return self.duck.fetch(_to_duckdb(query), table.fields)

    def default_value(self, field):
        with _as_query_errors():
            query = exp.select(parse(field.default, exp.Condition))
            Rewriter([], {}).rewrite(query)
            query.set("expressions", [coerce(query.selects[0], field)])
            return values.storer(field)(self.duck.fetch(_to_duckdb(query), [field])[0][0])

    def _names(self, node, context):
        dataset = node.db or context.default_dataset.get("datasetId")
        if not dataset:
            raise invalid(f'Table "{node.name}" must be qualified with a dataset.')
        if "INFORMATION_SCHEMA" in node.sql().upper():
            raise unmodelled("INFORMATION_SCHEMA")
        default_project = None if node.db else context.default_dataset.get("projectId")
        return node.catalog or default_project or context.project, dataset, node.name

    def _table(self, node, context):
        table = self.catalog.table(*self._names(node, context))
        context.location = context.location or table.dataset.location
        if context.location.lower() != table.dataset.location.lower():
            raise not_found(f"Dataset {table.dataset.id} was not found in {context.location}")
        return table

    def _writable_table(self, node, context):
        table = self._table(node, context)
        if table.is_view or table.is_result:
            raise invalid(f"DML over {table.id} is not allowed: it is a view or a query's result")
        if table.is_cdc:
            raise invalid(f"DML over table {table.id} is not supported: it has had upsert streams")
        return table

    def _translate(self, tree, context):
        """Point the tree at DuckDB's copies of its tables, and rewrite its expressions."""
        local_names = {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
        sources = []
        for node in list(tree.find_all(exp.Table)):
            if not node.db and node.name.lower() in local_names:
                continue
            table = self._table(node, context)
            alias = exp.TableAlias(this=exp.to_identifier(node.alias_or_name))
            sources.append((node.alias_or_name, table.fields))
            if table.is_view and node.args.get("sample"):
                raise invalid_query("TABLESAMPLE of a view is not supported")
            if table.is_view:
                view = exp.Var(this=self._view_sql(table, context))
                node.replace(exp.Subquery(this=view, alias=alias))
            else:
                # A table here is one block, so a TABLESAMPLE takes all of it.
                is_insert_target = isinstance(node.parent, exp.Insert | exp.Schema)
                seen = table.without_changes() if context.is_stale else table
                name = exp.to_identifier(self.duck.load(seen))
                node.replace(exp.Table(this=name, alias=None if is_insert_target else alias))
        Rewriter(sources, context.parameters).rewrite(tree)

    def _view_sql(self, view, context):
        if view in context.enclosing_views:
            raise invalid(f"View {view.id} refers to itself")
        inner = Context(view.dataset.project, enclosing_views=(*context.enclosing_views, view))
        inner.is_stale = context.is_stale
        return self._prepare_query(parse(view.settings["view"]["query"]), inner)[0]

    def _prepare_query(self, query, context):
        if not isinstance(query, exp.Query) or not query.selects:
            raise invalid_query("Syntax error: expected a query with a SELECT list")
        _name_results(query)
        self._translate(query, context)
        sql = _to_duckdb(query)
        fields = self.duck.describe(sql)
        named = [name.lower() for name in query.named_selects if name != "*"]
        if len(set(named)) < len(named):
            raise invalid_query("Duplicate column names in the result are not supported")
        return sql, fields

    def _modify(self, statement, context):
        if isinstance(statement, exp.Delete) and not statement.this:
            statement.set("this", statement.args.pop("tables")[0])
        if isinstance(statement, exp.Update | exp.Delete) and not statement.args.get("where"):
            raise invalid_query(f"{statement.key.upper()} must have a WHERE clause")
        table = self._writable_table(statement.this.find(exp.Table), context)
        self._translate(statement, context)
        if isinstance(statement, exp.Insert):
            _coerce_inserted_values(statement, table)
        count, rows = self.duck.modify(table, _to_duckdb(statement))
        store = values.storer(schema.Field("", "STRUCT", fields=table.fields))
        table.replace_rows([store(row) for row in rows])
        return count

    def _define(self, statement, context):
        node = statement.args["tables"][0] if isinstance(statement, exp.Drop) else statement.this
        node = node.find(exp.Table)
        names = self._names(node, context)
        if isinstance(statement, exp.Drop):
            sql_ddl.drop(self.catalog, names, statement)
        elif isinstance(statement, exp.Alter):
            if not statement.args.get("exists") or self.catalog.find_table(*names):
                sql_ddl.alter_table(self._table(node, context), statement.actions)
        elif statement.kind == "VIEW":
            query = statement.expression.sql("bigquery")
            view = {"view": {"query": query, "useLegacySql": False}}
            sql_ddl.create(self.catalog, names, statement, self.view_fields(query, names[0]), view)
        else:
            sql_ddl.create_table(self.catalog, names, statement)


def _coerce_inserted_values(insert, table):
    targets = [schema.find(table.fields, c.name) for c in insert.this.expressions] or table.fields
    if any(field.default is not None and field not in targets for field in table.fields):
        raise unmodelled("default values in INSERT")
    if isinstance(insert.expression, exp.Values) and None not in targets:
        for row in insert.expression.expressions:
            if len(row.expressions) != len(targets):
                raise invalid_query("Inserted row has wrong column count")
            row.set("expressions", list(map(coerce, row.expressions, targets)))
