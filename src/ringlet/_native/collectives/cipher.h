/* The records of records.py, sealed and opened by the libsodium functions that aead.py finds. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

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
    char key[LONGEST_KEY];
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

/* Both return 0, or -1 on failure, and need no GIL. `length` is without the tag. `out` may be exactly the input. */
static inline int cipher_seal(Cipher *cipher, const char *header, const char *payload, size_t length, char *out) {
    char nonce[LONGEST_NONCE] = {0};
    store_little(nonce + 4, cipher->count++, 8);
    return cipher->encrypt(out, NULL, payload, length, header, HEADER_SIZE, NULL, nonce, cipher->key);
}

static inline int cipher_open(Cipher *cipher, const char *header, const char *sealed, size_t length, char *out) {
    char nonce[LONGEST_NONCE] = {0};
    store_little(nonce + 4, cipher->count++, 8);
    return cipher->decrypt(out, NULL, NULL, sealed, length + cipher->tag_size, header, HEADER_SIZE, nonce, cipher->key);
}
