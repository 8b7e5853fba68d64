"""The whole service: each package's routes, and the web page."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from embedstore import InputError, Store
from embedstore.io.files import printable, user_path
from embedstore.io.remote import is_url
from embedstore.service.access import Access
from embedstore.service.app import new_app
from embedstore.service.embedding_routes import embedding_routes
from embedstore.service.gate import WEB_FILES
from embedstore.service.service import Service
from embedstore.service.store_routes import store_routes
from embedstore.store.store import Model
from retrieval.service.clip_retrieval_routes import clip_retrieval_routes
from retrieval.service.finder import Finder
from retrieval.service.search_routes import search_routes
from transfer_engine.bundles.bundle import Bundle, is_bundle
from transfer_engine.bundles.routes import bundle_routes
from turtle_engine.runs.run import Run
from turtle_engine.service.job_routes import job_routes
from turtle_engine.service.run_routes import run_routes
from turtle_engine.service.workspace import Workspace

WEB = Path(__file__).with_name("web")

Folder = str | Path | Run | Bundle


def create_app(
    folders: Sequence[Folder] = (),
    *,
    store: Store | None = None,
    models: Sequence[Model] | None = None,
    access: Access | None = None,
    fetch_from: Sequence[str] = (),
    workspace: str | Path | None = None,
) -> FastAPI:
    """An ASGI application for one process. `folders` are runs and model bundles to offer, by their names."""
    store, named = store or Store(), _by_name(folders)
    if workspace is None and is_url(store.address):
        raise InputError(
            "Jobs and corrections are kept on a disk, and this store is in a bucket; "
            "give --workspace a folder."
        )
    bundles = {name: folder for name, folder in named.items() if is_bundle(folder)}
    runs = {name: folder for name, folder in named.items() if name not in bundles}
    service = Service(store, models, fetch_from)
    desk = Workspace(user_path(workspace or Path(store.address, "service")).absolute(), runs, store)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            async with desk.working():
                yield
        finally:
            await service.close()

    app, finder = new_app(access or Access(), service.metrics, lifespan), Finder(service)
    for router in (
        embedding_routes(service),
        search_routes(finder),
        store_routes(service),
        clip_retrieval_routes(service, finder),
        job_routes(service, desk),
        run_routes(service, desk),
        bundle_routes(service, bundles),
    ):
        app.include_router(router)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(WEB / "index.html")

    @app.get(f"{WEB_FILES}/page.css", include_in_schema=False)
    async def style_of_the_reports() -> FileResponse:
        return FileResponse(str(files("embedstore.reports") / "templates" / "page.css"))

    app.mount(WEB_FILES, StaticFiles(directory=WEB))
    return app


def _by_name(folders: Sequence[Folder]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for given in folders:
        folder = user_path(given.path if isinstance(given, Run | Bundle) else given).resolve()
        if named.setdefault(printable(folder.name), folder) != folder:
            raise InputError(
                f"Two folders are called '{folder.name}', and requests know them by that name; rename one."
            )
    return named
