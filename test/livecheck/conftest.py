"""Points the service fixtures at the Google Cloud project that "make livecheck" was given.

In a rehearsal gcsink calls the sandbox instead, over TLS and with a key of the test issuer.
"""

import json
import os
from pathlib import Path
from urllib.parse import quote

import pytest
import requests
from google.auth.transport.requests import AuthorizedSession
from google.cloud import bigquery as bq
from google.cloud import bigquery_storage_v1
from google.cloud import bigtable as bt
from google.cloud import datastore as ds
from google.oauth2.service_account import Credentials

from harness.services import BigQuery, Bigtable, Datastore, unique_name
from secured.front import create_mapping
from secured.issuer import SCOPE


def setting(name):
    return os.getenv(f"LIVECHECK_{name}", "").strip()


@pytest.fixture
def stand_in(request):
    """The sandbox's TLS endpoints in a rehearsal, and otherwise None."""
    if not setting("PROJECT") or not setting("KEY"):
        pytest.exit("run this as: make livecheck PROJECT=id KEY=file", returncode=2)
    return request.getfixturevalue("front") if setting("KEY") == "emulators" else None


@pytest.fixture
def key(stand_in):
    return stand_in.issuer.key() if stand_in else json.loads(Path(setting("KEY")).read_bytes())


@pytest.fixture
def credentials(stand_in, key):
    """For Google's clients. None in a rehearsal."""
    return None if stand_in else Credentials.from_service_account_info(key, scopes=[SCOPE])


@pytest.fixture
def session(credentials):
    with AuthorizedSession(credentials) if credentials else requests.Session() as session:
        yield session


@pytest.fixture
def name():
    """Of the one remote table, dataset and bucket that a check may create."""
    return unique_name("gcsink_livecheck_")


@pytest.fixture
def connect(db, stand_in, key, monkeypatch):
    """Creates server s. Google's clients must not see the sandbox's emulators afterwards."""

    def create(service):
        if stand_in:
            stand_in.create_server(db, service)
        else:
            for variable in [v for v in os.environ if v.endswith("_EMULATOR_HOST")]:
                monkeypatch.delenv(variable)
            db.create_server(service, "s", emulator_host=None, emulator_url=None)
        create_mapping(db, key)

    return create


@pytest.fixture
def bigtable(connect, credentials, name):
    if credentials and not setting("INSTANCE"):
        pytest.skip("no Bigtable INSTANCE was named")
    service = Bigtable(setting("PROJECT"), setting("INSTANCE"))
    connect(service)
    if credentials:
        service.client = bt.Client(service.project, credentials=credentials, admin=True)
    yield service
    if service.table(name).exists():
        service.table(name).delete()


@pytest.fixture
def datastore(connect, credentials, name):
    service = Datastore(setting("PROJECT"))
    connect(service)
    if credentials:
        service.client = ds.Client(service.project, credentials=credentials)
    yield service
    service.client.delete_multi([entity.key for entity in service.rows(name)])


@pytest.fixture
def bigquery(connect, credentials, name):
    service = BigQuery(setting("PROJECT"), name)
    connect(service)
    if credentials:
        service.client = bq.Client(service.project, credentials=credentials)
        service.write_client = bigquery_storage_v1.BigQueryWriteClient(credentials=credentials)
    yield service
    service.client.delete_dataset(name, delete_contents=True, not_found_ok=True)


@pytest.fixture
def bucket(bigquery, stand_in, session, name):
    """The URL of the bucket that the check may create."""
    url = f"{bigquery.url if stand_in else 'https://storage.googleapis.com'}/storage/v1/b/{name}"
    yield url
    if session.get(url).status_code != 404:
        for item in session.get(f"{url}/o").json().get("items", []):
            session.delete(f"{url}/o/{quote(item['name'], safe='')}")
        session.delete(url).raise_for_status()
