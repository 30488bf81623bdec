"""Lists the models and adapters that a caller may use."""

from typing import Any

from starlette.responses import Response

from baton.router.front.http.model_choice import not_served, unknown_model
from baton.router.front.http.routes.call import RouteCall, json_response
from baton.router.pool.names import model_names, owners


async def list_all(call: RouteCall) -> Response:
    return json_response({"object": "list", "data": list((await _cards(call)).values())})


async def show(call: RouteCall) -> Response:
    if card := (await _cards(call)).get(call.id):
        return json_response(card)
    for pool in owners(call.router.pools.offered, call.id):
        if not pool.served and call.caller.may_use(*model_names(pool), call.id):
            raise not_served(pool)
    raise unknown_model(call.id)


async def _cards(call: RouteCall) -> dict[str, dict[str, Any]]:
    offered, caller = call.router.pools.offered, call.caller
    cards: dict[str, dict[str, Any]] = {}
    for pool in offered:
        if not (api := pool.api):
            continue
        for card in await api.model_cards():
            if caller.may_use(*api.model_names, card["id"]) and pool in owners(offered, card["id"]):
                if not caller.may_use(*api.model_names):  # only the model's own card has its length
                    card["max_model_len"] = api.fingerprint.max_model_len
                cards.setdefault(card["id"], card)
    return cards
