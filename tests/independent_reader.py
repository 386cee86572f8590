"""A second reader, which implements docs/format.md and docs/format-contents.md.

It imports nothing from the package. Its literal offsets and sizes are those of the specification.
"""

import hashlib
import hmac
import io
import itertools
import json
import unicodedata
import zlib
from functools import cache

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ed25519, mlkem, x25519
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

MAGIC = bytes.fromhex("894C4D49430D0A1A")
RECORD_MARKER = bytes.fromhex("8E524543")
PARITY_MARKER = bytes.fromhex("8E464958")
PRIME = 65537
# By format version.
HEADER_SIZES = {1: 1354, 2: 1354, 3: 1359}
CIPHERTEXT_OFFSETS = {1: 49, 2: 49, 3: 81}
FIRST_RECORD_OFFSETS = {1: 4096, 2: 8192, 3: 8192}
SOURCES = ["unknown", "microphone", "file", "array"]


def compute_sha256(data):
    return hashlib.sha256(data).digest()


def hkdf_extract(salt, secret):
    return hmac.digest(salt, secret, "sha256")


def hkdf_expand(key, info):
    return hmac.digest(key, info + b"\1", "sha256")


def pack_little_endian(*fields):
    return b"".join(value.to_bytes(size, "little") for value, size in fields)


def build_zip_container(members):
    local = central = b""
    for name, data in members.items():
        text = f"{{'descr': '|u1', 'fortran_order': False, 'shape': ({len(data)},), }}"
        npy = b"\x93NUMPY\x01\x00\x76\x00" + text.ljust(117).encode() + b"\n" + data
        entry = pack_little_endian(
            (20, 2), (0, 6), (33, 2), (zlib.crc32(npy), 4), (len(npy), 4), (len(npy), 4)
        )
        entry += pack_little_endian((10, 2), (0, 2))
        central += (
            b"PK\1\2"
            + pack_little_endian((20, 2))
            + entry
            + pack_little_endian((0, 10), (len(local), 4))
            + name
        )
        local += b"PK\3\4" + entry + name + npy
    end = pack_little_endian((0, 4), (2, 2), (2, 2), (112, 4), (len(local), 4), (0, 2))
    return local + central + b"PK\5\6" + end


def compute_shard_size(length):
    return next(size for size in (64 << n for n in range(9)) if length <= 16 * size**2)


def compute_message_length(total):
    for size in (64 << n for n in range(9)):
        estimate = (total - 256 * size - 2048) * size // (size + 16)
        for length in range(max(estimate - 16, 1), estimate + 17):
            repair = 16 * (-(-length // size) + 128) + 256 * size
            if compute_shard_size(length) == size and length + repair == total:
                return length
    raise ValueError("no key has this size")


def repair_key_message(data):
    """Return the header and ciphertext of a version 2 key, after Cauchy erasure decoding."""
    body = data[168:680] + data[848:-134]
    length = compute_message_length(len(body))
    size = compute_shard_size(length)
    count = -(-length // size)
    tables = body[length:], body[-8 * (count + 128) :]
    parity = body[length + 8 * (count + 128) :]
    shards = [body[offset : min(offset + size, length)] for offset in range(0, length, size)]
    shards += [parity[2 * size * j : 2 * size * (j + 1)] for j in range(128)]
    is_valid = [
        compute_sha256(s)[:8] in [t[8 * n : 8 * n + 8] for t in tables]
        for n, s in enumerate(shards)
    ]
    corrupt_indices = [i for i in range(count) if not is_valid[i]]
    usable = [j for j in range(128) if is_valid[count + j]]
    if len(usable) < len(corrupt_indices):
        raise ValueError("past repair")
    values = [np.frombuffer(s.ljust(size, b"\0"), "<u2").astype(int) for s in shards[:count]]
    equations = []
    for j in usable[: len(corrupt_indices)]:
        known = sum(pow(i + j + 1, -1, PRIME) * values[i] for i in range(count) if is_valid[i])
        remainder = np.frombuffer(shards[count + j], "<u4").astype(int) - known
        equations.append(
            np.append([pow(i + j + 1, -1, PRIME) for i in corrupt_indices], remainder) % PRIME
        )
    for n in range(len(corrupt_indices)):
        unit = equations[n] * pow(int(equations[n][n]), -1, PRIME) % PRIME
        equations = [unit if m == n else (e - e[n] * unit) % PRIME for m, e in enumerate(equations)]
    for i, equation in zip(corrupt_indices, equations, strict=True):
        values[i] = equation[len(corrupt_indices) :]
    return np.concatenate(values).astype("<u2").tobytes()[:length]


def decrypt_key_file(data, passphrase):
    """Return the arrays of a key file, repairing it if necessary."""
    try:
        data = repair_key_message(data)
    except ValueError:
        data = data[data.index(b'{"version": ') :]
    fields, size = json.JSONDecoder().raw_decode(data[:65536].decode("latin-1"))
    size = {1: size, 2: 512}[fields["version"]]
    header, remainder, nonce = data[:size], data[size:], bytes.fromhex(fields["nonce"])
    key = Argon2id(
        salt=bytes.fromhex(fields["salt"]),
        length=32,
        iterations=fields["passes"],
        lanes=fields["lanes"],
        memory_cost=fields["memory_kib"],
    ).derive(unicodedata.normalize("NFC", passphrase).encode())
    stream = Cipher(algorithms.ChaCha20(key, pack_little_endian((1, 4)) + nonce), None)
    remainder = remainder[remainder.index(stream.encryptor().update(b"PK\3\4")) :]
    end = stream.encryptor().update(remainder).rindex(b"PK\5\6" + bytes(4)) + 38
    return dict(np.load(io.BytesIO(ChaCha20Poly1305(key).decrypt(nonce, remainder[:end], header))))


def has_valid_container(data):
    size = int.from_bytes(data[18:22], "little") - 128
    members = {b"header.npy": data[168 : 168 + size], b"sealed.npy": data[336 + size : -134]}
    return build_zip_container(members) == data


@cache
def has_small_order(signer):
    """Double the point three times, using y alone, and see whether the identity results."""
    prime, y = 2**255 - 19, int.from_bytes(signer, "little") % 2**255
    d = -121665 * pow(121666, -1, prime)
    for _ in range(3):
        x_squared = (y * y - 1) * pow(d * y * y + 1, prime - 2, prime)
        y = (y * y + x_squared) * pow(2 + x_squared - y * y, prime - 2, prime) % prime
    return y == 1


def is_valid_signature(signer, digest, signature):
    if int.from_bytes(signer, "little") % 2**255 >= 2**255 - 19 or has_small_order(signer):
        return False
    try:
        ed25519.Ed25519PublicKey.from_public_bytes(signer).verify(signature, b"lmic/1 sig" + digest)
    except InvalidSignature:
        return False
    return True


def compute_header_digest(header):
    return compute_sha256(b"lmic/1 header" + header[:-64])


def find_header(data):
    locations = [
        (block + copy_index * size, size)
        for block in (0, 4096)
        for copy_index in range(3)
        for size in (1359, 1354)
    ]
    locations += [(max(len(data) - size, 0), size) for size in (1359, 1354)]
    valid_copies = [
        copy
        for offset, size in locations
        if len(copy := data[offset : offset + size]) == size and is_valid_header(copy)
    ]
    for copy in valid_copies:
        record_header = data[FIRST_RECORD_OFFSETS[copy[8]] :][:49]
        if record_header[45:] == compute_crc(copy[10:26] + record_header[:45]):
            return copy
    return valid_copies[0] if valid_copies else None


def is_valid_header(copy):
    return (
        copy[:8] == MAGIC
        and HEADER_SIZES.get(copy[8]) == len(copy)
        and copy[9] < 2
        and (copy[8] < 3 or copy[90] < 4)
        and is_valid_signature(copy[26:58], compute_header_digest(copy), copy[-64:])
    )


def read_origin(data):
    """Return a bundle's source and sequence number."""
    header = find_header(data)
    return (
        (SOURCES[header[90]], int.from_bytes(header[91:95])) if header[8] == 3 else ("unknown", 0)
    )


def compute_crc(data):
    return zlib.crc32(data).to_bytes(4)


def split_shards(span):
    return [span[max(end - 1024, 0) : end] for end in range(len(span), 0, -1024)][::-1]


def compute_parity(span):
    rows = np.frombuffer(bytes(-len(span) % 5120) + span, np.uint8).reshape(-1, 5120)
    return ~np.bitwise_xor.reduce(rows)


def pack_parity_header(header, copy_index, length):
    fields = PARITY_MARKER + bytes([copy_index]) + length.to_bytes(4)
    return fields + compute_crc(header[10:26] + fields)


def pack_parity_block(header, span):
    table = b"".join(map(compute_crc, split_shards(span)))
    first, second = (
        pack_parity_header(header, copy_index, len(span)) + table for copy_index in (0, 1)
    )
    return first + compute_parity(span).tobytes() + second


def repair_bundle(data, header):
    result, offset = bytearray(data), 8191
    while (offset := data.find(PARITY_MARKER, offset + 1)) >= 0:
        length = int.from_bytes(data[offset + 5 : offset + 9])
        copy_indices = [
            copy_index
            for copy_index in (0, 1)
            if data.startswith(pack_parity_header(header, copy_index, length), offset)
        ]
        table_size = 13 + 4 * -(-length // 1024)
        if (
            not copy_indices
            or (end := offset - copy_indices[0] * (table_size + 5120)) - length < 8192
        ):
            continue
        span, block = data[end - length : end], data[end:].ljust(2 * table_size + 5120, b"\0")
        syndrome = compute_parity(span) ^ np.frombuffer(
            block[table_size : table_size + 5120], np.uint8
        )
        shards, repaired = split_shards(span), b""
        for n, shard in enumerate(shards):
            crcs = [block[start + 13 + 4 * n :][:4] for start in (0, table_size + 5120)]
            if compute_crc(shard) not in crcs:
                column = syndrome.reshape(5, 1024)[(n - len(shards)) % 5]
                shard = (np.frombuffer(shard, np.uint8) ^ column[-len(shard) :]).tobytes()
            repaired += shard if compute_crc(shard) in crcs else b""
        if len(repaired) == length:
            result[end - length : end] = repaired
    return bytes(result)


def authenticate_record(data, offset, header):
    """Return the record at `offset` and its chain hash, which is None if the signature is invalid.

    Return None if no well-formed record starts there.
    """
    length = int.from_bytes(data[offset + 5 : offset + 9])
    size = CIPHERTEXT_OFFSETS[header[8]] + length + 16 + 64
    record = data[offset : offset + size]
    if len(record) < size or length > {0: 16 << 20, 255: 0}.get(record[4], -1):
        return None
    if record[45:49] != compute_crc(header[10:26] + record[:45]):
        return None
    if header[8] == 3:
        label, body = b"lmic/3 record", compute_sha256(record[:-64]) + record[49:81]
    else:
        label, body = b"lmic/1 chunk", record[:-64]
    digest = compute_sha256(label + compute_header_digest(header) + body)
    is_valid = is_valid_signature(header[26:58], digest, record[-64:])
    return record, compute_sha256(digest + record[-64:]) if is_valid else None


def compute_final_offset(end):
    return end if end % 512 + 129 <= 512 else end - end % 512 + 512


def verify_bundle(data, signer):
    """Return the verdict, the authentic records by index, and whether none is missing."""
    header = find_header(data)
    if header is None:
        if data[:8] == MAGIC and data[8:9] > b"\3":
            return "newer-version", {}, False
        if RECORD_MARKER in (data[4096:4100], data[8192:8196]):
            return "damaged", {}, False
        if len(data) <= 8192 and (not any(data) or MAGIC.startswith(data[:8])):
            return "incomplete", {}, False
        return "damaged" if data[:8] == MAGIC else "not-a-bundle", {}, False
    if signer != header[26:58]:
        return "unknown-signer", {}, False
    version = header[8]
    if len(data) <= FIRST_RECORD_OFFSETS[version]:
        return "incomplete", {}, False

    # `expected_bytes` is what a writer would have written for the records found so far.
    expected_bytes, span, is_chained = (header * 3).ljust(4096, b"\0") * min(version, 2), b"", True
    is_damaged = not data.startswith(expected_bytes)
    repaired = repair_bundle(data, header) if version > 1 else data
    records = {}
    next_index = 0
    chain_hash = compute_sha256(compute_header_digest(header) + header[-64:])
    search_offset = invalid_end = len(expected_bytes)
    while (offset := repaired.find(RECORD_MARKER, search_offset)) >= 0:
        search_offset = offset + 1
        if not (found := authenticate_record(repaired, offset, header)):
            continue
        record, end = found[0], offset + len(found[0])
        if found[1] is None:
            search_offset = max(search_offset, min(invalid_end, end))
            invalid_end = max(invalid_end, end)
            continue
        search_offset = end
        record_index, is_final = int.from_bytes(record[9:13]), record[4]
        if is_final and version == 1:
            expected_bytes = expected_bytes.ljust(compute_final_offset(len(expected_bytes)), b"\0")
        expected_bytes, span = expected_bytes + record, span + record
        is_chained &= (record_index, record[13:45]) == (next_index, chain_hash)
        is_in_position = (
            is_chained and search_offset == len(expected_bytes) and data.startswith(expected_bytes)
        )
        is_damaged |= not is_in_position and bool(is_final or data.startswith(record, offset))
        if version > 1 and (is_final or len(span) >= 122880):
            expected_bytes = (
                expected_bytes + pack_parity_block(header, span) + header * bool(is_final)
            )
            span = b""
        if is_final:
            verdict = "incomplete" if len(data) < len(expected_bytes) else "complete"
            is_damaged |= verdict == "complete" and data != expected_bytes
            return "damaged" if is_damaged else verdict, records, record_index == len(records)
        if record_index >= next_index:
            records[record_index] = record
            next_index, chain_hash = record_index + 1, found[1]
    for offset in (
        (len(data) - 129, compute_final_offset(len(expected_bytes))) if version == 1 else ()
    ):
        difference = int.from_bytes(data[offset : offset + 9]) ^ 0x8E524543FF00000000
        is_damaged |= offset + 129 <= len(data) and difference.bit_count() < 8
    return "damaged" if is_damaged else "incomplete", records, False


def derive_file_keys(data, recipient):
    """Return the payload key, the scrambler key and the salt key."""
    header = find_header(data)
    prefix, wrapped_key, key_commitment = header[:-1264], header[-1264:-96], header[-96:-64]
    ephemeral = wrapped_key[1088:1120]
    curve = x25519.X25519PrivateKey.from_private_bytes(recipient[64:])
    shared = hashlib.sha3_256(
        mlkem.MLKEM768PrivateKey.from_seed_bytes(recipient[:64]).decapsulate(wrapped_key[:1088])
        + curve.exchange(x25519.X25519PublicKey.from_public_bytes(ephemeral))
        + ephemeral
        + curve.public_key().public_bytes_raw()
        + bytes.fromhex("5C2E2F2F5E5C")
    ).digest()
    # The key schedule of RFC 9180.
    suite = b"HPKE-v1HPKE" + bytes.fromhex("647A00010003")
    context = b"\0" + hkdf_extract(b"", suite + b"psk_id_hash")
    context += hkdf_extract(b"", suite + b"info_hash" + prefix)
    secret = hkdf_extract(shared, suite + b"secret")
    key = hkdf_expand(secret, b"\0\x20" + suite + b"key" + context)
    nonce = hkdf_expand(secret, b"\0\x0c" + suite + b"base_nonce" + context)[:12]
    root = hkdf_extract(
        compute_sha256(prefix), ChaCha20Poly1305(key).decrypt(nonce, wrapped_key[1120:], None)
    )
    if hkdf_expand(root, b"lmic/1 commitment") != key_commitment:
        raise ValueError("wrong commitment")
    labels = b"lmic/1 payload", b"lmic/1 scrambler", b"lmic/3 salts"
    return [hkdf_expand(root, label) for label in labels]


def read_bundle(data, signer, recipient):
    """Return the verdict, and the index and payload of every authentic record."""
    verdict, records, _ = verify_bundle(data, signer)
    if not records:
        return verdict, []
    cipher = ChaCha20Poly1305(derive_file_keys(data, recipient)[0])
    offset = CIPHERTEXT_OFFSETS[find_header(data)[8]]
    return verdict, [
        (index, cipher.decrypt(index.to_bytes(11) + b"\0", record[offset:-64], None))
        for index, record in records.items()
    ]


def decode_measurement(body):
    rows, columns = body[7], body[8]
    planes = np.frombuffer(zlib.decompress(body[10 + 8 * body[9] :]), np.uint8).reshape(4, -1, 3)
    folded = sum(plane.astype(int) << 8 * byte_index for byte_index, plane in enumerate(planes))
    order = sorted(np.ndindex(rows, columns), key=lambda offset: offset[0] ** 2 + offset[1] ** 2)
    values = np.zeros((3, rows, columns))
    for (row, column), colors in zip(order, folded, strict=True):
        values[:, row, column] = np.where(colors % 2, -(colors + 1) // 2, colors // 2)
    return values


def demodulate_cells(values, arrays, steps):
    """Yield each color's cell bits by least squares alone, which suffices for a coarse grid."""
    unmixed = np.tensordot(arrays["unmix"], values * np.reshape(steps, (3, 1, 1)), 1)
    for color, (measurement, mean) in enumerate(zip(unmixed, arrays["mean"].copy(), strict=True)):
        measurement *= np.vdot(mean, mean) / np.vdot(measurement, mean)
        measurement[:3, :3] = mean[:3, :3] = 0
        whitened = (measurement - mean * np.vdot(measurement, mean) / np.vdot(mean, mean)) / arrays[
            "noise"
        ][color]
        matrix = arrays["response"][color].astype(float) @ arrays["basis"][color].T
        normal = matrix.T @ matrix + np.eye(matrix.shape[1])
        yield np.linalg.solve(normal, matrix.T @ whitened.ravel()) > 0


def unpack_codes(packed, frame_count, stream_info):
    """Return `frame_count` lists of codes."""
    bits, width = "".join(f"{byte:08b}" for byte in packed), stream_info["code_bits"]
    codes = [
        int(bits[index * width : (index + 1) * width], 2)
        for index in range(frame_count * stream_info["codebooks"])
    ]
    return list(itertools.batched(codes, stream_info["codebooks"], strict=True))


def decode_exposure(payload, arrays, scrambler_key):
    """Return the packed codes of an exact-mode exposure that needs no error correction."""
    settings = json.loads(arrays["facts"].tobytes())["settings"]
    bit_count = 3 * settings["grid"]["rows"] * settings["grid"]["columns"]
    if settings.get("checks"):
        payload_size = (bit_count - settings["checks"]) // 8 - 4
        sort_keys = hashlib.shake_256(b"lmic/2 cells").digest(8 * bit_count)
        bit_positions = np.frombuffer(sort_keys, "<u8").argsort(kind="stable")
    else:
        size = bit_count // 8
        payload_size = size - -(-size // 255) * settings["parity_bytes"] - 4
        bit_positions = range(bit_count)
    # A coarse grid can be read without undoing the small shift that type 6 states.
    body = payload[1:8] + payload[8 if payload[0] == 2 else 16 :]
    nonce = bytes(4) + (18 * int.from_bytes(body[:4]) + body[4]).to_bytes(12)
    cipher = Cipher(algorithms.ChaCha20(scrambler_key, nonce), None)
    cells = list(demodulate_cells(decode_measurement(body), arrays, settings["exact"]["steps"]))
    descrambled = np.frombuffer(cipher.decryptor().update(np.packbits(cells).tobytes()), np.uint8)
    message = np.packbits(np.unpackbits(descrambled)[bit_positions]).tobytes()
    if compute_crc(message[:payload_size]) != message[payload_size : payload_size + 4]:
        raise ValueError("the exposure's CRC is wrong")
    return message[:payload_size]


def is_audio_slot(payload):
    return payload[0] in (2, 3, 6, 66, 67, 70) and payload[5] < 16


def split_gains(payload):
    """Return a slot's payload without its gains, and the gain codes of each of its frames."""
    frame_count = int.from_bytes(payload[6:8])
    if payload[0] < 64:
        return payload, [b""] * frame_count
    gains = [payload[8 + 2 * index : 10 + 2 * index] for index in range(frame_count)]
    return bytes([payload[0] - 64]) + payload[1:8] + payload[8 + 2 * frame_count :], gains


def read_slot_codes(data, arrays):
    """Return the frames of each audio slot by slot number, preferring rescue records."""
    recipient = arrays["recipient"].tobytes()
    payloads = [
        payload for _, payload in read_bundle(data, arrays["signer"].tobytes(), recipient)[1]
    ]
    stream_info, scrambler_key = json.loads(payloads[0][1:]), derive_file_keys(data, recipient)[1]
    slots = {}
    slot_payloads = [split_gains(payload)[0] for payload in filter(is_audio_slot, payloads)]
    for payload in sorted(slot_payloads, key=lambda payload: payload[0] != 3):
        if (slot_number := 16 * int.from_bytes(payload[1:5]) + payload[5]) not in slots:
            is_rescue = payload[0] == 3
            packed = payload[8:] if is_rescue else decode_exposure(payload, arrays, scrambler_key)
            slots[slot_number] = unpack_codes(packed, int.from_bytes(payload[6:8]), stream_info)
    return dict(sorted(slots.items()))


def compute_exact_codes_digest(data, arrays):
    """Return the SHA-256 of a bundle's codes, as big-endian 16-bit integers."""
    frames = itertools.chain(*read_slot_codes(data, arrays).values())
    return hashlib.sha256(np.array(list(frames), ">u2").tobytes()).hexdigest()


def split_subtree(seed, leaves):
    """Return the seed and the leaves of the left child, and those of the right child."""
    left_count = -(-len(leaves) // 2)
    return (
        (compute_sha256(b"\2" + seed), leaves[:left_count]),
        (compute_sha256(b"\3" + seed), leaves[left_count:]),
    )


def hash_subtree(seed, leaves):
    """Hash a subtree of `leaves`, each of which is (frame index, dropout flag, codes).

    In a normalized recording, each leaf also has its gain codes.
    """
    if len(leaves) > 1:
        left, right = split_subtree(seed, leaves)
        return compute_sha256(b"\1" + hash_subtree(*left) + hash_subtree(*right))
    frame_index, flag, codes, *gains = leaves[0]
    packed_codes = b"".join([*(code.to_bytes(2) for code in codes), *gains])
    return compute_sha256(b"\0" + seed + frame_index.to_bytes(8) + bytes([flag]) + packed_codes)


def derive_root_seed(salt_key, leaves):
    return hmac.digest(salt_key, leaves[0][0].to_bytes(8), "sha256")


def compute_commitment(salt_key, stream, leaves):
    position = leaves[0][0].to_bytes(8) + len(leaves).to_bytes(2)
    root = hash_subtree(derive_root_seed(salt_key, leaves), leaves)
    return compute_sha256(b"lmic/3 slot" + compute_sha256(stream) + position + root)


def open_subtree(seed, leaves, disclosed):
    """Return the opening of a subtree for the frame indices in `disclosed`."""
    is_disclosed = [frame_index in disclosed for frame_index, *_ in leaves]
    if all(is_disclosed):
        return seed
    if not any(is_disclosed):
        return hash_subtree(seed, leaves)
    return b"".join(open_subtree(*child, disclosed) for child in split_subtree(seed, leaves))


def read_commitments(data, signer):
    """Return the commitment field of each authentic record of a version 3 bundle."""
    return [record[49:81] for record in verify_bundle(data, signer)[1].values()]


def compute_expected_commitments(data, arrays):
    """Return what each record's commitment must be, given the codes of an exact-mode bundle."""
    header, recipient = find_header(data), arrays["recipient"].tobytes()
    payloads = [payload for _, payload in read_bundle(data, header[26:58], recipient)[1]]
    stream = header[10:26] + header[9:10] + header[90:91] + payloads[0]
    stream_info, salt_key = json.loads(payloads[0][1:]), derive_file_keys(data, recipient)[2]
    hop, flagged_frames = stream_info["hop"], set()
    for gap in (json.loads(payload[1:]) for payload in payloads if payload[0] == 4):
        samples = range(gap["start"], gap["start"] + max(gap["samples"], 1))
        flagged_frames.update(sample // hop for sample in samples)
    commitments, gains = {}, {}
    for payload in filter(is_audio_slot, payloads):
        gains.setdefault(16 * int.from_bytes(payload[1:5]) + payload[5], split_gains(payload)[1])
    for slot_number, frames in read_slot_codes(data, arrays).items():
        frames_with_gains = zip(frames, gains[slot_number], strict=True)
        numbered_frames = enumerate(frames_with_gains, slot_number * stream_info["frames_per_slot"])
        leaves = [(index, index in flagged_frames, *frame) for index, frame in numbered_frames]
        commitments[slot_number] = compute_commitment(salt_key, stream, leaves)
    return [
        commitments[16 * int.from_bytes(payload[1:5]) + payload[5]]
        if is_audio_slot(payload)
        else bytes(32)
        for payload in payloads
    ]
