"""Cloud Storage, as far as staging for load jobs needs it, and the reading of staged objects."""

import fnmatch
import json
import re

from . import schema, values
from .errors import Refusal, duplicate, invalid, not_found, unmodelled

OBJECTS_PER_PAGE = 3


class Bucket:
    def __init__(self, project, resource):
        self.project = project
        self.resource = {"kind": "storage#bucket", "location": "US", **resource}
        self.objects = {}

    def describe(self, name):
        size = str(len(self.objects[name]))
        return {
            "kind": "storage#object",
            "bucket": self.resource["name"],
            "name": name,
            "size": size,
        }


class Storage:
    """Callers hold the catalog's lock. Methods take the request, then the names in its path."""

    def __init__(self):
        self.buckets = {}

    def project_of(self, names, options):
        """Whose faults and journal a call belongs to."""
        bucket = self.buckets.get(names[0]) if names else None
        return bucket.project if bucket else options.get("project", "")

    def _bucket(self, name):
        if name not in self.buckets:
            raise not_found(f"Bucket {name}")
        return self.buckets[name]

    def insert_bucket(self, request):
        name = request.body.get("name", "")
        if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", name):
            raise invalid(f"Invalid bucket name: {name!r}")
        if name in self.buckets:
            raise duplicate(f"Bucket {name}")
        self.buckets[name] = Bucket(request.options["project"], request.body)
        return self.buckets[name].resource

    def get_bucket(self, request, bucket):
        return self._bucket(bucket).resource

    def delete_bucket(self, request, bucket):
        if self._bucket(bucket).objects:
            raise Refusal("ABORTED", "The bucket you tried to delete is not empty.")
        del self.buckets[bucket]

    def insert_object(self, request, bucket):
        if request.options.get("uploadType") != "media":
            raise unmodelled("uploads other than uploadType=media")
        bucket, name = self._bucket(bucket), request.options["name"]
        if name in bucket.objects and request.options.get("ifGenerationMatch") == "0":
            raise Refusal("FAILED_PRECONDITION", "At least one of the pre-conditions did not hold.")
        bucket.objects[name] = request.body
        return bucket.describe(name)

    def get_object(self, request, bucket, name):
        if name not in self._bucket(bucket).objects:
            raise not_found(f"Object {bucket}/{name}")
        return self.buckets[bucket].describe(name)

    def delete_object(self, request, bucket, name):
        self.get_object(request, bucket, name)
        del self.buckets[bucket].objects[name]

    def list_objects(self, request, bucket):
        bucket = self._bucket(bucket)
        prefix, after = request.options.get("prefix", ""), request.options.get("pageToken", "")
        names = sorted(name for name in bucket.objects if name.startswith(prefix) and name > after)
        page = names[:OBJECTS_PER_PAGE]
        reply = {"items": [bucket.describe(name) for name in page]} if page else {}
        return reply | ({"nextPageToken": page[-1]} if page != names else {})

    def read(self, uri):
        """The contents of the objects that a load job's URI names."""
        match = re.fullmatch(r"gs://([^/]+)/([^*]*\*?[^*]*)", uri)
        if not match:
            raise invalid(f"Invalid source URI: {uri}")
        pattern = re.sub(r"([?[])", r"[\1]", match[2])
        objects = self._bucket(match[1]).objects
        if "*" not in match[2] and match[2] in objects:
            return [objects[match[2]]]
        found = [data for name, data in objects.items() if fnmatch.fnmatchcase(name, pattern)]
        if not found:
            raise not_found(f"Uris {uri}")
        return found


def _loaded(field, value):
    if value is None:
        return None
    if field.repeated:
        return [_loaded(field.element(), item) for item in value]
    if field.fields:
        members = {name.lower(): member for name, member in value.items()}
        if unknown := [name for name in members if schema.find(field.fields, name) is None]:
            raise ValueError(f"No such field: {unknown[0]}")
        if any(f.default is not None and f.name.lower() not in members for f in field.fields):
            raise unmodelled("default values in a load job")
        return tuple(_loaded(each, members.get(each.name.lower())) for each in field.fields)
    is_text = isinstance(value, str) and field.type != "JSON"
    return values.parser(field)(value if is_text else json.dumps(value))


def read_rows(fields, data):
    """The rows of an object in the format NEWLINE_DELIMITED_JSON."""
    row = schema.Field("", "STRUCT", fields=fields)
    store = values.storer(row)
    try:
        return [store(_loaded(row, json.loads(line))) for line in data.split(b"\n") if line]
    except values.BAD_VALUE as error:
        raise invalid(f"Error while reading data: {error}") from None
