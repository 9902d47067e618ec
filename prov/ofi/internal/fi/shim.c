//go:build ofi && cgo

#include "shim.h"
#include <dlfcn.h>
#include <signal.h>
#include <string.h>

#define CALLS(X) X(fi_version) X(fi_strerror) X(fi_dupinfo) X(fi_freeinfo) X(fi_getinfo) X(fi_fabric)
#define DECLARE(name) static __typeof__(&name) found_##name;
#define FIND(name) if (!(found_##name = dlsym(library, #name))) goto missing;
CALLS(DECLARE)

char *weft_ofi_load(void) {
	void *library = dlopen("libfabric.so.1", RTLD_NOW);
	if (!library) goto missing;
	CALLS(FIND)
	return NULL;
missing:;
	const char *why = dlerror();
	return strdup(why ? why : "a symbol is null");
}

uint32_t weft_ofi_version(void) { return found_fi_version(); }
const char *weft_ofi_strerror(int code) { return found_fi_strerror(code); }
struct fi_info *weft_ofi_dupinfo(const struct fi_info *info) { return found_fi_dupinfo(info); }
void weft_ofi_freeinfo(struct fi_info *info) { found_fi_freeinfo(info); }
int weft_ofi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric) { return found_fi_fabric(attr, fabric, NULL); }

int weft_ofi_getinfo(uint32_t version, const struct fi_info *hints, struct fi_info **found) {
	return found_fi_getinfo(version, NULL, NULL, 0, hints, found);
}

enum { SIGNALS = 32 };
static struct sigaction noted[SIGNALS];

void weft_ofi_note_signals(void) {
	for (int i = 1; i < SIGNALS; i++) sigaction(i, NULL, &noted[i]);
}

static void *library_of(void (*handler)(int)) {
	Dl_info about;
	return dladdr((void *)handler, &about) ? about.dli_fbase : NULL;
}

// A change that the program has made meanwhile, as by signal.Notify or signal.Ignore, stays.
void weft_ofi_restore_signals(void) {
	void *program = library_of((void (*)(int))weft_ofi_note_signals);
	for (int i = 1; i < SIGNALS; i++) {
		struct sigaction now;
		if (sigaction(i, NULL, &now) || now.sa_handler == noted[i].sa_handler) continue;
		void *owner = library_of(now.sa_handler);
		if (owner && owner != program) sigaction(i, &noted[i], NULL);
	}
}

static ssize_t post_one(struct fid_ep *ep, const struct weft_ofi_request *r) {
	void *local = (void *)r->local, *descriptor = (void *)r->descriptor, *context = (void *)r->context;
	switch (r->kind) {
	case WEFT_OFI_SEND:
		return fi_send(ep, local, r->length, descriptor, r->peer, context);
	case WEFT_OFI_RECEIVE:
		return fi_recv(ep, local, r->length, descriptor, FI_ADDR_UNSPEC, context);
	case WEFT_OFI_READ:
		return fi_read(ep, local, r->length, descriptor, r->peer, r->remote, r->key, context);
	}
	struct fi_msg_rma write = {
		.msg_iov = &(struct iovec){local, r->length}, .desc = &descriptor, .iov_count = 1, .addr = r->peer,
		.rma_iov = &(struct fi_rma_iov){r->remote, r->length, r->key}, .rma_iov_count = 1, .context = context,
	};
	return fi_writemsg(ep, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE);
}

struct weft_ofi_counts weft_ofi_post(uintptr_t ep, const struct weft_ofi_request *requests, int n) {
	struct weft_ofi_counts counts = {0};
	while (counts.posted < n && !(counts.error = -post_one((void *)ep, &requests[counts.posted]))) counts.posted++;
	return counts;
}

static uint32_t id_of(void *context) { return ((struct weft_ofi_context *)context)->id; }

struct weft_ofi_counts weft_ofi_poll(uintptr_t ep, const struct weft_ofi_request *requests, int n,
	uintptr_t queue, struct weft_ofi_completion *into) {
	struct weft_ofi_counts counts = weft_ofi_post(ep, requests, n);
	if (counts.error == FI_EAGAIN) counts.error = 0;

	struct fi_cq_msg_entry done[WEFT_OFI_BATCH];
	struct fid_cq *cq = (void *)queue;
	ssize_t got = fi_cq_read(cq, done, WEFT_OFI_BATCH);
	for (; counts.taken < got; counts.taken++)
		into[counts.taken] = (struct weft_ofi_completion){id_of(done[counts.taken].op_context), done[counts.taken].len};
	for (int i = 0; got == -FI_EAVAIL && i < WEFT_OFI_BATCH; i++) {
		struct { struct fi_cq_err_entry entry; char later_fields[64]; } failed = {0};
		if (fi_cq_readerr(cq, &failed.entry, 0) != 1) break;
		if (failed.entry.op_context) // or else it is the provider's own
			into[counts.taken++] = (struct weft_ofi_completion){
				id_of(failed.entry.op_context), 0, failed.entry.err ? abs(failed.entry.err) : FI_EOTHER, failed.entry.prov_errno};
	}
	if (got < 0 && got != -FI_EAGAIN && got != -FI_EAVAIL && got != -FI_EINTR) counts.error = -got;
	return counts;
}
