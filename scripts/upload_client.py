"""Uploads to the web_service example until it refuses connections: upload_client.py ADDRESS SUMS

Each acknowledged upload gets a line in SUMS, as sha256sum writes them.
"""

import hashlib
import http.client
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

CLIENTS = 8
MOST_UPLOADS = 2000


def upload(address, sums):
    connection = http.client.HTTPConnection(address, timeout=30)
    for _ in range(MOST_UPLOADS):
        body = os.urandom(20_000)
        try:
            connection.request("POST", "/uploads", body)
            response = connection.getresponse()
        except ConnectionRefusedError:
            return
        except ConnectionError:
            # A request can cross the close of an idle connection. It must then have left no trace.
            connection.close()
            continue
        assert response.status == 200, response.status
        sums.write(f"{hashlib.sha256(body).hexdigest()}  {int(response.read())}\n".encode())
        time.sleep(0.01)
    raise AssertionError("the service never stopped")


with open(sys.argv[2], "ab", buffering=0) as sums, ThreadPoolExecutor(CLIENTS) as pool:
    list(pool.map(lambda _: upload(sys.argv[1], sums), range(CLIENTS)))
print("passed")
