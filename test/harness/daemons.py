"""Starts the programs that stand in for Google's services."""

import subprocess
import sys

from harness import CHECKOUT, emulators, wait_until
from harness.installation import make
from harness.processes import is_listening, reserve_port


class Daemon:
    """A server that is ready once all its ports listen, and never outlives this process."""

    def __init__(self, name, command, ports, folder, variables):
        self.name = name
        self.ports = ports
        self.variables = variables
        self.log_path = folder / f"{name}.log"
        with open(self.log_path, "w") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", "--", *map(str, command)],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C in an interactive command is not meant for the services.
                start_new_session=True,
            )

    def wait_until_ready(self):
        def ready():
            if self.process.poll() is not None:
                raise ChildProcessError(f"{self.name} did not start:\n{self.log_path.read_text()}")
            return all(map(is_listening, self.ports))

        wait_until(ready, what=f"{self.name} to start")

    def stop(self):
        self.process.kill()
        self.process.wait()


def bigquery_variables(rest_port, grpc_port):
    return {
        "BIGQUERY_EMULATOR_HOST": f"http://127.0.0.1:{rest_port}",
        "BIGQUERY_STORAGE_EMULATOR_HOST": f"127.0.0.1:{grpc_port}",
    }


def bigtable_emulator(folder):
    port = reserve_port()
    command = [emulators.find(emulators.BIGTABLE), "-host", "127.0.0.1", "-port", port]
    variables = {"BIGTABLE_EMULATOR_HOST": f"127.0.0.1:{port}"}
    return Daemon("bigtable", command, [port], folder, variables)


def datastore_emulator(folder):
    port = reserve_port()
    command = [
        "java",
        "-Xmx2g",
        # A run is too short to repay the optimizing compiler and the collector's threads.
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-XX:-UsePerfData",
        "-Duser.language=en",
        f"-Djava.io.tmpdir={folder}",
        "-cp",
        emulators.find(emulators.FIRESTORE),
        "com.google.cloud.datastore.emulator.firestore.CloudFirestore",
        "--host=127.0.0.1",
        f"--port={port}",
        "--database-mode=datastore-mode",
    ]
    variables = {"DATASTORE_EMULATOR_HOST": f"127.0.0.1:{port}"}
    return Daemon("datastore", command, [port], folder, variables)


def strict_proxy(emulator, folder):
    """Its variables take the place of the emulator's."""
    ports = port, control = reserve_port(), reserve_port()
    command = [sys.executable, "-m", "proxy", emulator.name, "--emulator-port", *emulator.ports]
    command += ["--port", port, "--control-port", control]
    variables = dict.fromkeys(emulator.variables, f"127.0.0.1:{port}")
    variables[f"SANDBOX_{emulator.name.upper()}_CONTROL_URL"] = f"http://127.0.0.1:{control}"
    return Daemon(f"{emulator.name}-proxy", command, ports, folder, variables)


def bigquery_double(folder):
    ports = rest, grpc = reserve_port(), reserve_port()
    command = [sys.executable, "-m", "bigquery_double", "--rest-port", rest, "--grpc-port", grpc]
    return Daemon("bigquery", command, ports, folder, bigquery_variables(rest, grpc))


def counting_endpoint(folder, latency_ms=0, certificate=None):
    """With a file of a key and its certificate, its ports speak TLS as well."""
    make("build/counting")
    ports = rest, grpc = reserve_port(), reserve_port()
    variables = bigquery_variables(rest, grpc) | {
        "BIGTABLE_EMULATOR_HOST": f"127.0.0.1:{grpc}",
        "DATASTORE_EMULATOR_HOST": f"127.0.0.1:{grpc}",
        "SANDBOX_COUNT_URL": f"http://127.0.0.1:{rest}/count",
    }
    command = [CHECKOUT / "build/counting", rest, grpc, latency_ms]
    command += [certificate] if certificate else []
    return Daemon("counting", command, ports, folder, variables)
