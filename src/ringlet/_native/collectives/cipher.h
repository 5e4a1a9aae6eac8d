/* The records of records.py, sealed and opened by the libsodium functions that aead.py finds. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { HEADER_SIZE = 24, LONGEST_TAG = 32, LONGEST_KEY = 32, LONGEST_NONCE = 16, MAX_PAYLOAD = 1 << 20 };

typedef unsigned long long Length;
typedef int Encrypt(char *sealed, Length *sealed_length, const char *plain, Length length, const char *header,
                    Length header_length, const char *unused, const char *nonce, const char *key);
typedef int Decrypt(char *plain, Length *plain_length, char *unused, const char *sealed, Length length,
                    const char *header, Length header_length, const char *nonce, const char *key);

/* One direction of one link. */
typedef struct {
    Encrypt *encrypt;
    Decrypt *decrypt;
    size_t tag_size; /* 0 in clear */
    PyObject *keys;  /* gives the key of a generation */
    char key[LONGEST_KEY];
    uint64_t records_per_key;
    uint64_t count; /* records so far, which is the next nonce */
} Cipher;

static inline void store_little(char *at, uint64_t value, int size) {
    for (int i = 0; i < size; i++) at[i] = (char)(value >> 8 * i);
}

static inline uint64_t load_little(const char *at, int size) {
    uint64_t value = 0;
    for (int i = 0; i < size; i++) value |= (uint64_t)(unsigned char)at[i] << 8 * i;
    return value;
}

/* Counts a record, and gives its nonce. For the first of each generation, it takes the GIL and gets the key. */
static inline int cipher_advance(Cipher *cipher, char *nonce) {
    uint64_t count = cipher->count++;
    store_little(nonce + 4, count, 8);
    if (count % cipher->records_per_key != 0) return 0;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *key = PyObject_CallFunction(cipher->keys, "K", (Length)(count / cipher->records_per_key));
    int usable = key != NULL && PyBytes_Check(key) && PyBytes_Size(key) <= LONGEST_KEY;
    if (usable) memcpy(cipher->key, PyBytes_AsString(key), (size_t)PyBytes_Size(key));
    Py_XDECREF(key);
    PyGILState_Release(state);
    return usable ? 0 : -1;
}

/* Both are called without the GIL, and return 0, or -1 on failure, with an exception set if getting a key raised.
 * `length` is without the tag. `out` may be exactly the input. */
static inline int cipher_seal(Cipher *cipher, const char *header, const char *payload, size_t length, char *out) {
    char nonce[LONGEST_NONCE] = {0};
    if (cipher_advance(cipher, nonce) < 0) return -1;
    return cipher->encrypt(out, NULL, payload, length, header, HEADER_SIZE, NULL, nonce, cipher->key);
}

static inline int cipher_open(Cipher *cipher, const char *header, const char *sealed, size_t length, char *out) {
    char nonce[LONGEST_NONCE] = {0};
    if (cipher_advance(cipher, nonce) < 0) return -1;
    return cipher->decrypt(out, NULL, NULL, sealed, length + cipher->tag_size, header, HEADER_SIZE, nonce, cipher->key);
}
