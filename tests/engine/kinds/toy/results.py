from optworkers.results import Results

RESULTS = Results
