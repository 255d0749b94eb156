"""Runs the Autobahn suite against one side, on loopback. It needs Python 2.7, as the suite does.

    run.py server|client PROGRAM REPORTS_FOLDER CASES
"""
from __future__ import print_function

import collections, json, os, shutil, subprocess, sys

from autobahntestsuite import fuzzing
from twisted.internet import defer, reactor, utils

PASSING = ["OK", "INFORMATIONAL", "NON-STRICT"]


def test_server(program, spec):
    server = subprocess.Popen([program, "127.0.0.1:0"], stdout=subprocess.PIPE, stderr=sys.stdout)
    try:
        url = "ws://" + server.stdout.readline().split()[-1]
        suite = fuzzing.FuzzingClientFactory(dict(spec, servers=[{"agent": "loopgroup", "url": url}]))
        if suite.specCases:
            reactor.run()
    finally:
        server.kill()
        server.wait()
    return suite.specCases


def test_client(program, spec):
    suite = fuzzing.FuzzingServerFactory(dict(spec, url="ws://127.0.0.1"))
    # `wstest` would listen on every interface.
    port = reactor.listenTCP(0, suite, interface="127.0.0.1").getHost().port
    suite.setSessionParameters(url="ws://127.0.0.1:%d" % port)

    @defer.inlineCallbacks
    def run_cases():
        for case in suite.specCases:
            url = "ws://127.0.0.1:%d/runCase?agent=loopgroup&casetuple=%s" % (port, case)
            _, errors, status = yield utils.getProcessOutputAndValue(program, [url], os.environ)
            # 1 is for an error, which many cases call for.
            if status > 1:
                raise Exception("the client has ended with %d in %s: %s" % (status, case, errors))

    # The last case is recorded only when its connection is seen to close.
    stop = lambda _: reactor.callLater(1, reactor.stop)
    reactor.callWhenRunning(lambda: run_cases().addErrback(print).addBoth(stop))
    reactor.run()
    suite.createReports()
    return suite.specCases


def main(side, program, reports, patterns):
    shutil.rmtree(reports, ignore_errors=True)
    os.makedirs(reports)
    console, sys.stdout = sys.stdout, open(os.path.join(reports, "log"), "w", 1)
    test = {"server": test_server, "client": test_client}[side]
    cases = test(program, {"outdir": reports, "cases": patterns.split(",")})
    sys.stdout = console
    if not cases:
        sys.exit("no case matches " + patterns)

    with open(os.path.join(reports, "index.json")) as index:
        results = json.load(index).get("loopgroup", {})
    failures = []
    for aspect in ["behavior", "behaviorClose"]:
        verdicts = [results.get(case, {}).get(aspect, "NOT RUN") for case in cases]
        counts = collections.Counter(verdicts)
        names = PASSING + sorted(set(counts) - set(PASSING))
        print("%s, %d cases, %s: %s" % (side, len(cases), aspect, ", ".join("%d %s" % (counts[it], it) for it in names)))
        failures += ["%s %s: %s" % (case, aspect, it) for case, it in zip(cases, verdicts) if it not in PASSING]
    if failures:
        sys.exit("\n".join(failures + ["see " + os.path.join(reports, "index.html")]))


main(*sys.argv[1:])
