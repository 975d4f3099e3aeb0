"""A real JupyterLab on 127.0.0.1, and one notebook of it in headless Chromium."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import nbformat

TOKEN = "only-for-this-test"
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
EXECUTE = """async code => {
    const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
    const { content } = await kernel.requestExecute({ code: "", user_expressions: { value: code } }).done;
    return content.user_expressions.value;
}"""
RUN_NEW_CELL = """async source => {
    const notebook = jupyterapp.shell.currentWidget.content;
    notebook.model.sharedModel.addCell({ cell_type: "code", source, metadata: { trusted: true } });
    notebook.activeCellIndex = notebook.widgets.length - 1;
    await jupyterapp.commands.execute("notebook:run-cell");
    return notebook.activeCell.model.outputs.toJSON();
}"""


@contextmanager
def serving(folder):
    """The address of a server whose files, settings and state all lie in `folder`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for name, values in SETTINGS.items():
        path = folder / "settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    env = os.environ | {name: str(folder / name.lower()) for name in (*homes, "IPYTHONDIR")}
    env |= {"JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"), "OMP_NUM_THREADS": "1"}
    options = [f"--port={port}", f"--IdentityProvider.token={TOKEN}", f"--ServerApp.root_dir={folder}"]
    options += ["--ip=127.0.0.1", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    options += ["--LabApp.extension_manager=readonly"]
    address = f"http://127.0.0.1:{port}"
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], env=env, stderr=log)
    try:
        while not _answers(address):
            assert server.poll() is None, (folder / "server.log").read_text()
            time.sleep(0.3)
        yield address
    finally:
        server.kill()  # Asked to stop, it may wait for ever on its kernels. They end when it is gone.
        server.wait()


def _answers(address):
    try:
        return httpx.get(f"{address}/api", trust_env=False).is_success
    except httpx.TransportError:
        return False


class Notebook:
    """A notebook that is open in a page. Requests to anywhere else are refused, and kept in `outside`."""

    def __init__(self, browser, address, path, cells=None):
        if cells is not None:
            kernel = {"name": "python3", "display_name": "Python 3"}
            listed = list(map(nbformat.v4.new_code_cell, cells))
            nbformat.write(nbformat.v4.new_notebook(cells=listed, metadata={"kernelspec": kernel}), path)
        self.page, self.outside = browser.new_page(viewport={"width": 1200, "height": 1400}), []
        self.page.set_default_timeout(180_000)
        self.page.route(lambda url: not url.startswith(address), self._refuse)
        self.page.goto(f"{address}/lab/workspaces/{path.stem}/tree/{path.name}?token={TOKEN}")
        self._wait_for_kernel()

    def reload(self):
        self.page.reload()
        self._wait_for_kernel()

    def _wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def _refuse(self, route):
        self.outside.append(route.request.url)
        route.abort()

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def run_new_cell(self, code):
        """What some code prints in a new cell at the end."""
        outputs = self.page.evaluate(RUN_NEW_CELL, code)
        assert all(output["output_type"] != "error" for output in outputs), outputs
        return "".join("".join(output.get("text", "")) for output in outputs)

    def python(self, expression):
        """The value of an expression in the kernel, by way of JSON."""
        found = self.page.evaluate(EXECUTE, f"__import__('json').dumps({expression}).encode().hex()")
        assert found["status"] == "ok", found
        return json.loads(bytes.fromhex(found["data"]["text/plain"].strip("'")))
