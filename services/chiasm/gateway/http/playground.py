"""The page at /. Its files need no key, since the page is where one is entered."""

from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from chiasm.gateway.fleet.router import Router
from chiasm.gateway.http.middleware import tenant_of

FILES = {
    "/" if path.name == "index.html" else f"/playground/{path.name}": path
    for path in Path(__file__).with_name("static").iterdir()
}
# The page's temperature if the checkpoint has none. At the API's 1, small models talk nonsense.
TEMPERATURE = 0.2
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": "default-src 'self'; img-src data:; media-src data:; "
    "base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}


def routes(router: Router) -> list[Route]:
    async def send_file(content: bytes, media_type: str, request: Request) -> Response:
        return Response(content, headers=HEADERS, media_type=media_type)

    async def describe_server(request: Request) -> Response:
        """What /v1/models does not say of the model that the query names."""
        _, variants = router.find(request.query_params.get("model", ""), tenant_of(request.scope))
        pipeline = max(variants, key=lambda variant: variant.is_ready).loaded()
        return JSONResponse(
            {
                "max_body_bytes": pipeline.model.options.max_body_bytes,
                "temperature": pipeline.model.sampling_defaults.get("temperature", TEMPERATURE),
                "encoder_device": await pipeline.encoder_device(),
            }
        )

    pages = [
        Route(route, partial(send_file, path.read_bytes(), MEDIA_TYPES[path.suffix]))
        for route, path in FILES.items()
    ]
    return [*pages, Route("/playground/server", describe_server)]
