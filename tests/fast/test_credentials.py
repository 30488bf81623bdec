"""Who a request's headers say that it is from."""

import asyncio

import pytest

from baton.common.settings import RouterSettings
from baton.router.front.http import auth
from baton.router.front.http.auth import Keys
from tests.support.stack import until


def find(keys, authorization=None, api_key=None):
    headers = {b"authorization": authorization, b"x-api-key": api_key}
    return keys.find({name: value.encode() for name, value in headers.items() if value is not None})


@pytest.mark.parametrize(
    ("authorization", "api_key", "label"),
    [
        ("Bearer one", None, "api-key-1"),
        ("bearer \t one ", "", "api-key-1"),
        ("one", None, "api-key-1"),
        (None, "one", "api-key-1"),
        (None, "Bearer one", "api-key-1"),
        ("Bearer unused", "one", "api-key-1"),
        ("Bearer", "one", "api-key-1"),
        ("Basic dXNlcg==", "one", "api-key-1"),
        ("Bearer one", "unused", "api-key-1"),
        ("Bearer two", "one", "api-key-2"),
        ("Bearer unused", "unused", None),
        ("Basic one", None, None),
        ("Bearer ", "", None),
        (None, None, None),
    ],
)
def test_a_valid_key_in_either_header_gets_in(authorization, api_key, label):
    caller = find(Keys(RouterSettings(api_key=("one", "two"))), authorization, api_key)
    assert (caller and caller.label) == label


@pytest.mark.parametrize(
    ("given", "admins", "others"),
    [
        ((), {"none", "app", "root", "team", "ops"}, set()),
        (("admin_key",), {"root"}, {"none", "app", "team", "ops"}),
        (("api_key",), set(), {"app"}),
        (("keys",), {"ops"}, {"team"}),
        (("admin_key", "api_key", "keys"), {"root", "ops"}, {"app", "team"}),
    ],
)
def test_once_any_key_is_set_only_an_admins_opens_admin_routes(tmp_path, given, admins, others):
    (path := tmp_path / "keys").write_text("[{name: team, key: team}, {name: ops, key: ops, admin: true}]")
    settings = {"admin_key": "root", "api_key": ("app",), "keys": str(path)}
    keys = Keys(RouterSettings(**{name: settings[name] for name in given}))
    callers = {key: caller for key in ("none", "app", "root", "team", "ops") if (caller := find(keys, api_key=key))}
    assert ({key for key in callers if callers[key].is_admin}, set(callers)) == (admins, admins | others)


@pytest.fixture
async def reread(tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "_REREAD_SECONDS", 0.01)
    (path := tmp_path / "keys").write_text("[{name: team, key: old}]")
    keys = Keys(RouterSettings(keys=str(path)))
    rereading = asyncio.create_task(keys.keep_rereading())
    yield keys, path
    rereading.cancel()


async def test_a_team_stays_the_same_caller_with_a_new_key_and_the_last_key_can_be_revoked(reread):
    keys, path = reread
    before = find(keys, api_key="old")
    path.write_text("[{name: team, key: new}]")
    await until(lambda: not find(keys, api_key="old"))
    after = find(keys, api_key="new")
    assert (after.name, after.credential, after.cache) == (before.name, before.credential, before.cache)
    path.write_text("[]")
    await until(lambda: not find(keys, api_key="new"))
    assert find(keys) is None


@pytest.mark.parametrize("spoil", [lambda path: path.write_text("[{name: team"), lambda path: path.unlink()])
async def test_a_file_that_does_not_load_is_a_problem_until_it_is_put_back(reread, spoil):
    keys, path = reread
    text = path.read_text()
    spoil(path)
    await until(lambda: keys.problem)
    await asyncio.sleep(0.05)
    assert (str(path) in keys.problem, find(keys, api_key="old").label) == (True, "team")
    path.write_text(text)
    await until(lambda: keys.problem is None)
