import importlib
import importlib.util
import warnings

import pytest


@pytest.fixture(scope="session")
def tf():
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs the parity extra")
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module("tensorflow")


@pytest.fixture
def session(tf):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        yield session
