#include "cipher.h"

enum { NONCE_SIZE = 12, CTRL_GET_TAG = 0x10, CTRL_SET_TAG = 0x11, KEEP_DIRECTION = -1 };

/* OpenSSL's EVP interface, in the order of `libcrypto.FUNCTIONS`. Its ABI is the same from 1.1 on. */
static struct {
    void *(*context_new)(void);
    void (*context_free)(void *context);
    const void *(*aes_128_gcm)(void);
    int (*init)(void *context, const void *cipher, void *engine, const char *key, const char *nonce, int sealing);
    int (*update)(void *context, char *out, int *written, const char *in, int length);
    int (*final)(void *context, char *out, int *written);
    int (*control)(void *context, int request, int length, void *data);
} evp;

PyObject *cipher_bind(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long at[7];
    if (!PyArg_ParseTuple(args, "KKKKKKK:bind_cipher", &at[0], &at[1], &at[2], &at[3], &at[4], &at[5], &at[6]))
        return NULL;
#define BIND(function, index) evp.function = (__typeof__(evp.function))(uintptr_t)at[index]
    BIND(context_new, 0);
    BIND(context_free, 1);
    BIND(aes_128_gcm, 2);
    BIND(init, 3);
    BIND(update, 4);
    BIND(final, 5);
    BIND(control, 6);
    Py_RETURN_NONE;
}

int cipher_set_key(Cipher *cipher, const char *key, int sealing) {
    if (cipher->context == NULL && evp.context_new != NULL) cipher->context = evp.context_new();
    if (cipher->context == NULL) return -1;
    return evp.init(cipher->context, evp.aes_128_gcm(), NULL, key, NULL, sealing) == 1 ? 0 : -1;
}

void cipher_free(Cipher *cipher) {
    if (cipher->context != NULL) evp.context_free(cipher->context);
    cipher->context = NULL;
}

static int transform(Cipher *cipher, const char *header, const char *in, size_t length, char *out) {
    char nonce[NONCE_SIZE] = {0};
    int written;
    store_little(nonce + 4, cipher->count++, 8);
    return evp.init(cipher->context, NULL, NULL, NULL, nonce, KEEP_DIRECTION) == 1 &&
           evp.update(cipher->context, NULL, &written, header, HEADER_SIZE) == 1 &&
           (length == 0 || evp.update(cipher->context, out, &written, in, (int)length) == 1);
}

static int finish(Cipher *cipher) {
    char unused[TAG_SIZE]; /* GCM holds nothing back */
    int written;
    return evp.final(cipher->context, unused, &written) == 1;
}

int cipher_seal(Cipher *cipher, const char *header, const char *payload, size_t length, char *out) {
    int sealed = transform(cipher, header, payload, length, out) && finish(cipher) &&
                 evp.control(cipher->context, CTRL_GET_TAG, TAG_SIZE, out + length) == 1;
    return sealed ? 0 : -1;
}

int cipher_open(Cipher *cipher, const char *header, char *sealed, size_t length, char *out) {
    int opened = transform(cipher, header, sealed, length, out) &&
                 evp.control(cipher->context, CTRL_SET_TAG, TAG_SIZE, sealed + length) == 1 && finish(cipher);
    return opened ? 0 : -1;
}

PyObject *cipher_try(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer key, header, record;
    unsigned long long count;
    int sealing, worked = 0;
    if (!PyArg_ParseTuple(args, "y*Ky*w*p:try_cipher", &key, &count, &header, &record, &sealing)) return NULL;
    Cipher cipher = {.count = count};
    size_t length = (size_t)record.len - TAG_SIZE;
    if (key.len == KEY_SIZE && header.len == HEADER_SIZE && record.len >= TAG_SIZE && length <= MAX_PAYLOAD &&
        cipher_set_key(&cipher, key.buf, sealing) == 0)
        worked = sealing ? cipher_seal(&cipher, header.buf, record.buf, length, record.buf) == 0
                         : cipher_open(&cipher, header.buf, record.buf, length, record.buf) == 0;
    cipher_free(&cipher);
    PyBuffer_Release(&key);
    PyBuffer_Release(&header);
    PyBuffer_Release(&record);
    return PyBool_FromLong(worked);
}
