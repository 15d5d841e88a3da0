"""The sample of keys that a query ordered by __scatter__ gives, where the emulator gives none."""

import hashlib

from google.cloud.datastore_v1 import types

Request = types.RunQueryRequest.pb()
Response = types.RunQueryResponse.pb()
More = types.QueryResultBatch.MoreResultsType


def asks_for_sample(request):
    return [order.property.name for order in request.query.order] == ["__scatter__"]


def next_batch(request, rule, run_query):
    """A cursor is the number of keys before it."""
    keys = _stored(request, rule, run_query) if rule["paths"] is None else _given(request, rule)
    query = request.query
    start = int(query.start_cursor or 0)
    limit = query.limit.value if query.HasField("limit") else len(keys)
    end = min(len(keys), start + min(limit, rule["batch"]))
    more = More.NOT_FINISHED if limit > rule["batch"] else More.MORE_RESULTS_AFTER_LIMIT
    batch = {
        "entity_results": [{"entity": {"key": key}} for key in keys[start:end]],
        "end_cursor": b"%d" % end,
        "more_results": more if end < len(keys) else More.NO_MORE_RESULTS,
    }
    return Response(batch=batch).SerializeToString()


def _stored(request, rule, run_query):
    everything = Request()
    everything.CopyFrom(request)
    for field in ("order", "limit", "start_cursor"):
        everything.query.ClearField(field)
    found = Response.FromString(run_query(everything.SerializeToString())).batch.entity_results
    keys = [result.entity.key for result in found]
    return sorted((key for key in keys if _scatter(key) % rule["one_in"] == 0), key=_scatter)


def _scatter(key):
    path = b"".join(element.SerializeToString() for element in key.path)
    return int.from_bytes(hashlib.sha256(path).digest(), "big")


def _given(request, rule):
    def element(kind, identifier):
        return {"kind": kind, "id" if isinstance(identifier, int) else "name": identifier}

    return [
        {"partition_id": request.partition_id, "path": list(map(element, path[::2], path[1::2]))}
        for path in rule["paths"]
    ]
