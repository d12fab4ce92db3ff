"""The results of a projection job."""

from functools import cached_property

from optworkers.projection.tree import Tree
from optworkers.results import Results


class ProjectionResults(Results):
    @cached_property
    def tree(self) -> Tree:
        """The job's tree, as it was when the run began."""
        return Tree.from_dict(self.record["details"]["tree"])


RESULTS = ProjectionResults
