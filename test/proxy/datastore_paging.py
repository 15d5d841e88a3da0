"""Answers a query in batches, where the emulator gives all of it in one.

Each batch is a query of its own, so it sees what the service would. The emulator reads the whole
kind for every query, even for one row. So batches grow fast, and the cursor counts them; and a
long scan at a fixed time, whose results cannot change, is read far ahead.
"""

import threading

from google.cloud.datastore_v1 import types

Request = types.RunQueryRequest.pb()
Response = types.RunQueryResponse.pb()
More = types.QueryResultBatch.MoreResultsType

CURSOR_MARK = b"\xffbatch"
# The least and the most results in a query's first batch, its second, and so on.
BATCH_SIZES = [(0, 2), (0, 0), (1, 300), (50_000, 100_000)]
LONG_PAGE = 1000
READ_AHEAD = 100_000


class ReadAhead:
    """Wraps run_query(bytes) -> bytes, and keeps what follows the last long page."""

    def __init__(self, run_query):
        self.run_query = run_query
        self.lock = threading.Lock()
        self.next_request = None
        self.rest = []
        self.whole = None

    def __call__(self, data):
        request = Request.FromString(data)
        query = request.query
        limit = query.limit.value
        is_fixed = request.read_options.HasField("read_time")
        if not is_fixed or query.offset or not LONG_PAGE <= limit < READ_AHEAD:
            return self.run_query(data)
        query.limit.value = READ_AHEAD
        with self.lock:
            if request != self.next_request or len(self.rest) <= limit:
                self.whole = Response.FromString(self.run_query(request.SerializeToString())).batch
                self.rest = list(self.whole.entity_results)
            if len(self.rest) <= limit:
                return Response(batch=self.whole).SerializeToString()
            page, self.rest = self.rest[:limit], self.rest[limit:]
            query.start_cursor = page[-1].cursor
            self.next_request = request
            batch = {
                "entity_result_type": self.whole.entity_result_type,
                "read_time": self.whole.read_time,
                "entity_results": page,
                "end_cursor": page[-1].cursor,
                "more_results": More.MORE_RESULTS_AFTER_LIMIT,
            }
            return Response(batch=batch).SerializeToString()


def next_batch(request, choices, run_query):
    """Answer a request, which is changed, with the help of run_query(bytes) -> bytes."""
    query = request.query
    number, query.start_cursor = _unwrap(query.start_cursor)
    _, query.end_cursor = _unwrap(query.end_cursor)

    size = choices.randint(*BATCH_SIZES[number])
    if query.offset:
        # The emulator gives a cursor for a result, but none for what it has skipped.
        size = max(size, 1)
    # Google's Python client forgets an end cursor after the first batch.
    is_cut = not query.end_cursor and (not query.HasField("limit") or size < query.limit.value)
    if is_cut:
        query.limit.value = size

    if is_cut and size == 0 and number > 0:
        response = _empty(request)
    else:
        response = Response.FromString(run_query(request.SerializeToString()))
    batch = response.batch
    if is_cut and batch.more_results == More.MORE_RESULTS_AFTER_LIMIT:
        batch.more_results = More.NOT_FINISHED
    following = min(number + 1, len(BATCH_SIZES) - 1)
    batch.end_cursor = CURSOR_MARK + bytes([following]) + (batch.end_cursor or query.start_cursor)
    return response.SerializeToString()


def _empty(request):
    """A batch without results. The one before it has shown that the query is sound."""
    response = Response(batch={"more_results": More.NOT_FINISHED})
    if request.read_options.HasField("read_time"):
        response.batch.read_time.CopyFrom(request.read_options.read_time)
    else:
        response.batch.read_time.GetCurrentTime()
    return response


def _unwrap(cursor):
    """The number of the batch that a cursor leads to, and the emulator's own cursor."""
    if not cursor.startswith(CURSOR_MARK):
        return 0, cursor
    return cursor[len(CURSOR_MARK)], cursor[len(CURSOR_MARK) + 1 :]
