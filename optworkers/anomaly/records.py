"""The columns of an anomaly run's results and trials."""

import pyarrow as pa

SCORED = "scored"
KNOWN_LABEL = "known_label"
TRIALS = "trials"
MOST_REASONS = 3

REASON = pa.struct([("group", pa.string()), ("share", pa.float64())])


def result_schema(has_labels: bool) -> pa.Schema:
    fields = [("score", pa.float64()), ("flagged", pa.bool_()), ("top_groups", pa.list_(REASON))]
    return pa.schema(fields + [(KNOWN_LABEL, pa.int8())] * has_labels)
