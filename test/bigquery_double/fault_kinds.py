"""The faults that need knowledge of BigQuery, with their options. `...` marks a required one."""

BIGQUERY_KINDS = {
    # AppendRows: row_errors for the rows whose bytes contain `marker`, under that status code.
    "refuse_rows": {"marker": ..., "code": "INVALID_ARGUMENT"},
    # The created stream that the call names is gone for good, and its uncommitted rows with it.
    # What the service then says is undocumented, so the status and StorageError can be chosen.
    "expire_stream": {"code": "NOT_FOUND", "storage_error": "STREAM_NOT_FOUND"},
    # The Write API does not know a table that it has never served.
    "lag_table": {"code": "PERMISSION_DENIED"},
    # The Write API goes by the columns it last saw, or those that the table was created with.
    # The service sometimes leaves the StorageError out of the resulting refusal.
    "lag_column": {"details": True},
    # jobs.insert, jobs.query: the job ends in this error and changes nothing.
    "fail_job": {"reason": "backendError", "message": "Injected fault: fail_job"},
    # As under max_staleness, a query sees no upsert or delete unless its script lifts the setting.
    "stale_reads": {},
    # A jobs method reports the job as still running.
    "delay_job": {},
    # tables.get reports this size, as for a table too large to keep here.
    "inflate_table": {"rows": ..., "bytes": ...},
}
