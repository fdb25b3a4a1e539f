from tests.engine.queueing.conftest import engine as engine
from tests.engine.queueing.conftest import pool as pool
from tests.engine.recovery.conftest import rig as rig
