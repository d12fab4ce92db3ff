"""From the file that a boosting library writes to a `Reading`."""

from optworkers.counterfactual.models.boosters.booster import Hints, first_line
from optworkers.counterfactual.models.boosters.catboost import read_catboost
from optworkers.counterfactual.models.boosters.lightgbm import read_lightgbm
from optworkers.counterfactual.models.boosters.xgboost import read_xgboost
from optworkers.counterfactual.models.formats import Format
from optworkers.counterfactual.models.reading import Reading
from optworkers.errors import InputError

READERS = {
    Format.XGBOOST: read_xgboost,
    Format.LIGHTGBM: read_lightgbm,
    Format.CATBOOST: read_catboost,
}


def read_booster(content: bytes, kind: Format, hints: Hints) -> Reading:
    try:
        return READERS[kind](content, hints)
    except InputError:
        raise
    except Exception as error:  # a damaged field may be of any type, or missing
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"it cannot be read ({cause}). Save the model again.") from error
