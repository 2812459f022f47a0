"""Where the package's public names come from. Import them from `babylon_rl`."""

from babylon_rl.errors import BabylonError as BabylonError
from babylon_rl.ingestion.catalogue import read_trajectories as read_trajectories
from babylon_rl.ingestion.formats import parse_trajectory as parse_trajectory
from babylon_rl.ingestion.ingest import ingest as ingest
from babylon_rl.ingestion.refusals import RecordError as RecordError
from babylon_rl.ingestion.schema import Action as Action
from babylon_rl.ingestion.schema import EnvironmentState as EnvironmentState
from babylon_rl.ingestion.schema import LLMCall as LLMCall
from babylon_rl.ingestion.schema import MarketOutcome as MarketOutcome
from babylon_rl.ingestion.schema import ProviderAccess as ProviderAccess
from babylon_rl.ingestion.schema import Step as Step
from babylon_rl.ingestion.schema import Trajectory as Trajectory
from babylon_rl.ingestion.schema import WindowStatistics as WindowStatistics
from babylon_rl.ingestion.windows import Window as Window
from babylon_rl.ingestion.writer import IngestReport as IngestReport
from babylon_rl.release.deployments import deploy as deploy
from babylon_rl.release.deployments import live_version as live_version
from babylon_rl.release.deployments import rollback as rollback
from babylon_rl.settings import Settings as Settings
from babylon_rl.settings import load_settings as load_settings
from babylon_rl.store.database import open_store as open_store
