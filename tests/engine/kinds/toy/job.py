from tests.engine.toy import ToyJob

JOB = ToyJob
