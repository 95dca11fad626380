"""Small servers on loopback, for the ways in which real services differ from moto."""

import contextlib
import re
import threading
from xml.sax.saxutils import escape

from werkzeug import Request, Response
from werkzeug.serving import make_server


@contextlib.contextmanager
def serving(answer):
    """Gives the address of a server that passes each request to the function `answer`."""
    server = make_server("127.0.0.1", 0, Request.application(answer), threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


def intercept(s3, answer):
    """Lets `answer` see each request before moto does. Where it returns None, moto answers."""
    server = s3.server._server
    moto = getattr(server.app, "moto", server.app)

    def app(environ, start_response):
        return (answer(Request(environ)) or moto)(environ, start_response)

    app.moto, server.app = moto, app


def xml_error(status, code):
    """S3 and Azure share this form."""
    body = f"<Error><Code>{code}</Code><Message>The server says {code}.</Message></Error>"
    return Response(body, status, {"x-ms-error-code": code}, mimetype="application/xml")


class AzureBlobs:
    """The container `box` of the account `me`. Its listing has one blob a page, and an empty page first."""

    def __init__(self):
        self.blobs, self.blocks, self.denied = {}, {}, None

    def __call__(self, request):
        container, _, name = request.path.removeprefix("/me/").partition("/")
        if container != "box":
            return xml_error(404, "ContainerNotFound")
        if self.denied and self.denied in name:
            return xml_error(403, "AuthorizationPermissionMismatch")
        if request.args.get("comp") == "list":
            return self.page(request.args.get("prefix", ""), int(request.args.get("marker", 0)))
        if request.method == "PUT":
            return self.put(name, request.args, request.get_data())
        if name not in self.blobs:
            return xml_error(404, "BlobNotFound")
        if request.method == "DELETE":
            del self.blobs[name]
            return Response(status=202)
        return self.get(self.blobs[name], request.headers.get("x-ms-range"))

    def page(self, prefix, number):
        names = sorted(name for name in self.blobs if name.startswith(prefix))
        kind = "<Properties><BlobType>BlockBlob</BlobType></Properties>"
        blob = f"<Blob><Name>{escape(names[number - 1])}</Name>{kind}</Blob>" if number else ""
        marker = number + 1 if number < len(names) else ""
        body = f"<Blobs>{blob}</Blobs><NextMarker>{marker}</NextMarker>"
        opening = '<EnumerationResults ServiceEndpoint="" ContainerName="box">'
        return Response(f"{opening}<Prefix>{prefix}</Prefix>{body}</EnumerationResults>", mimetype="application/xml")

    def put(self, name, query, data):
        if query.get("comp") == "block":
            self.blocks[query["blockid"]] = data
        elif query.get("comp") == "blocklist":
            self.blobs[name] = b"".join(self.blocks[block] for block in re.findall("<Latest>(.*?)<", data.decode()))
        else:
            self.blobs[name] = data
        return Response(status=201)

    def get(self, data, wanted):
        headers = {"x-ms-blob-type": "BlockBlob"}
        if wanted is None:
            return Response(data, 200, headers)
        if not data:
            return xml_error(416, "InvalidRange")
        first, last = map(int, re.findall(r"\d+", wanted))
        part = data[first : last + 1]
        return Response(part, 206, {**headers, "Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"})
