from tests.engine.toy import ToyWorkload

WORKLOAD = ToyWorkload
