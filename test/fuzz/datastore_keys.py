"""Inputs for Datastore's keys and typed properties, written by Google's libraries."""

import json
from urllib.parse import quote_plus, unquote_plus

from google.cloud import datastore
from google.cloud.datastore.helpers import GeoPoint, entity_to_protobuf
from google.cloud.datastore_v1.types import Entity, Key
from google.protobuf import text_format


def key_texts(random):
    form = random.choice(["literal", "java", "app engine"])
    letters = 'ab )("%+\\\né😀' + ("" if form == "literal" else "',`")
    path = []
    for _ in range(random.randint(1, 4)):
        kind, name = ("".join(random.choices(letters, k=random.choice([1, 3, 90]))) for _ in "kn")
        path += [kind, random.choice([name, 1, -5, 2**63 - 1, random.randrange(1, 2**40)])]
    key = datastore.Key(*path, project="p", namespace=random.choice([None, "n.s"]))
    message = Key.pb(key.to_protobuf())

    if form == "java":
        text = quote_plus(text_format.MessageToString(message, as_utf8=random.random() < 0.5))
    elif form == "app engine":
        text = key.to_legacy_urlsafe(random.choice([None, "s~"])).decode()
    else:
        message.ClearField("partition_id")
        pieces = [
            f"`{part}`" if place % 2 == 0 else f"'{part}'" if isinstance(part, str) else str(part)
            for place, part in enumerate(path)
        ]
        text = f"{random.choice(['key', 'KEY '])}({random.choice([',', ' , ']).join(pieces)})"
    return bytes([form == "literal"]) + text.encode(), message.SerializeToString()


def typed_entities(random):
    def key(*path):
        return datastore.Key(*path, project="p")

    choice, name = random.randrange(3), "".join(random.choices("ab é😀", k=random.randint(1, 9)))
    parent, account = (random.randrange(1, 2 ** random.randint(1, 63)) for _ in range(2))
    x, y = random.randrange(-180, 180) + 0.5, random.randrange(-90, 90) + 0.25
    document = {name: [parent, x, None, {"t": True}], "s": name}
    entity = datastore.Entity(key("Parent", parent, "t", name))
    entity.update(
        literal=key("A", account, "B", name),
        account=key("Account", account),
        place=GeoPoint(y, x),
        json=document,
    )
    literal = f"key(Parent, {parent}, t, '{name}')"
    expected = {
        "parent": None if choice else parent,
        "literal": f"key(A, {account}, B, '{name}')",
        "account": account,
        "place": f"({x},{y})",
        "json": document,
    }

    def is_read(text):
        row = json.loads(text)
        k = row.pop("k")
        if choice == 2:
            return row == expected and text_format.Parse(unquote_plus(k), Key.pb()()) == whole
        return row == expected and k == (literal if choice else name)

    whole = Key.pb(entity.key.to_protobuf())
    data = Entity.pb(entity_to_protobuf(entity)).SerializeToString(deterministic=True)
    return bytes([choice]) + data, is_read
