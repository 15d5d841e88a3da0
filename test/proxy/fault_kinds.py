"""The faults that need knowledge of the service, with their options. `...` marks a required one.

All but sample_keys act on MutateRows or Commit alone. `share` is the part of a request's rows that
is hit, and at least one is.
"""

BIGTABLE_KINDS = {
    # If the request's bytes contain `marker`, every entry gets `code` and nothing is written.
    "refuse_rows": {"marker": ..., "code": "INVALID_ARGUMENT"},
    # Some entries get `code`. With `applied` they are written all the same.
    "fail_entries": {"code": "UNAVAILABLE", "share": 0.5, "applied": False},
    # The stream ends well, without a word on some entries.
    "omit_entries": {"share": 0.5, "applied": False},
    # Fail at once, and write later: right after another request has written something different
    # to one of the same rows, `margin` seconds before the call's deadline, after `delay` seconds
    # or when the rule is cleared, whichever comes first. Unlike apply_late, it keeps the deadline.
    "straggle": {"code": "UNAVAILABLE", "delay": 600, "margin": 0.25},
}

DATASTORE_KINDS = {
    # If the request's bytes contain `marker`, the call fails with `code` and nothing is written.
    "refuse_rows": {"marker": ..., "code": "INVALID_ARGUMENT"},
    # A commit outside a transaction leaves out some mutations, applies the others and fails.
    "fail_entries": {"code": "UNAVAILABLE", "share": 0.5},
    # As for Bigtable, but a commit may land at any time, so its deadline plays no part.
    "straggle": {"code": "UNAVAILABLE", "delay": 2},
    # A query ordered by __scatter__ finds one entity in so many, or else keys with these flat
    # paths. Otherwise it finds none, since the emulator reads the whole kind for each range.
    # A reply has `batch` keys at most.
    "sample_keys": {"one_in": 128, "paths": None, "batch": 20},
}


def marked(faults, call):
    """The refuse_rows rule that fires for the call, if there is one."""
    return faults.fire(call, "refuse_rows", when=lambda rule: call.mentions([rule["marker"]]))


def victims(rule, count):
    """The indexes of the rows that a rule with a `share` hits."""
    return set(rule.random.sample(range(count), min(count, max(1, int(count * rule["share"])))))
