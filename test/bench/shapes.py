"""The rows that the benchmarks write, and where they write them."""

from dataclasses import dataclass, field

from harness.services import SERVICES, unique_name


@dataclass(frozen=True)
class Shape:
    """Columns after the bigint key `id`, as {name: (type, expression of the row number g)}."""

    columns: dict
    weight: int = 1  # a run takes so many times fewer of these rows

    @property
    def definition(self):
        return ", ".join(["id bigint", *(f"{n} {t}" for n, (t, _) in self.columns.items())])

    def select(self, first, last):
        values = ", ".join(["g", *(f"({v})::{t}" for t, v in self.columns.values())])
        return f"SELECT {values} FROM generate_series(({first})::bigint, {last}) g"


SHAPES = {
    "main": Shape(
        {
            "account": ("integer", "g % 9973"),
            "quantity": ("smallint", "g % 100"),
            "price": ("numeric(12, 2)", "g % 100000 / 100.0"),
            "score": ("double precision", "g / 7.0"),
            "active": ("boolean", "g % 2 = 0"),
            "created": ("timestamptz", "'2024-01-01Z'::timestamptz + g * interval '1.5 s'"),
            "token": ("uuid", "md5(g::text)"),
            "name": ("text", "'customer ' || g"),
            "note": ("text", "md5(g::text) || left(md5((-g)::text), 16)"),
        }
    ),
    "narrow": Shape({"n": ("integer", "g % 9973")}),
    "wide": Shape(
        {f"c{i}": ("integer" if i % 2 else "text", f"g + {i}") for i in range(199)}, weight=20
    ),
    "large": Shape(
        {
            "body": (
                "text",
                "SELECT string_agg(md5(g || '.' || i), '') FROM generate_series(1, 3200) i",
            )
        },
        weight=500,
    ),
    "numeric": Shape(
        {f"n{i}": ("numeric(20, 6)", f"g * {i + 1} / 7.0") for i in range(9)}, weight=2
    ),
    "jsonb": Shape(
        {
            "doc": (
                "jsonb",
                "SELECT jsonb_object_agg('key' || i, jsonb_build_array(g + i, md5(g || '.' || i)))"
                " FROM generate_series(1, 10) i",
            )
        },
        weight=4,
    ),
    "array": Shape(
        {
            "numbers": ("bigint[]", "array_fill(g, array[20])"),
            "words": ("text[]", "array['a', g::text]"),
        },
        weight=2,
    ),
}


@dataclass(frozen=True)
class Contender:
    """One way to write to one service, with default settings."""

    service: str
    options: dict = field(default_factory=dict)

    def create_server(self, db):
        return db.create_server(SERVICES[self.service](), unique_name("server_"), **self.options)


CONTENDERS = {
    "Bigtable": Contender("bigtable"),
    "Datastore": Contender("datastore"),
    "BigQuery upsert": Contender("bigquery"),
    "BigQuery append": Contender("bigquery", {"write_mode": "append"}),
}

# COMMIT does not wait for these, so only workloads that wait for delivery can time them.
ALL_CONTENDERS = CONTENDERS | {
    "BigQuery pending": Contender("bigquery", {"write_mode": "append", "stream_type": "pending"}),
    "BigQuery merge": Contender("bigquery", {"write_mode": "merge"}),
    "BigQuery default": Contender("bigquery", {"write_mode": "append", "stream_type": "default"}),
    "BigQuery load": Contender("bigquery", {"write_mode": "load", "gcs_bucket": "bench"}),
    "BigQuery load, direct": Contender("bigquery", {"write_mode": "load"}),
}
