"""For `--middleware`."""

from starlette.responses import PlainTextResponse


async def turn_away(request, call_next):
    if "x-turn-away" in request.headers:
        return PlainTextResponse("turned away", 403)
    return await call_next(request)


class Shout:
    """It changes every event of a stream, so none may pass it."""

    def __init__(self, app):
        self._app = app

    async def __call__(self, scope, receive, send):
        async def shout(message):
            await send(
                message | {"body": message["body"].replace(b"cmpl-", b"CMPL-")} if "body" in message else message
            )

        await self._app(scope, receive, shout)
