// Calls into libfabric through dlopen, typed by its own headers. Most of its functions are
// inline, and reach the provider through its objects.
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

// weft_ofi_load returns NULL, or a message that the caller frees.
char *weft_ofi_load(void);
uint32_t weft_ofi_version(void);
const char *weft_ofi_strerror(int code);
struct fi_info *weft_ofi_dupinfo(const struct fi_info *info);
void weft_ofi_freeinfo(struct fi_info *info);
int weft_ofi_getinfo(uint32_t version, const struct fi_info *hints, struct fi_info **found);
int weft_ofi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric);

// Providers install signal handlers that would run on a goroutine's stack, or end a process
// that Go's would spare. Each call that may do so stands between these two.
void weft_ofi_note_signals(void);
void weft_ofi_restore_signals(void);

enum { WEFT_OFI_BATCH = 64 };
enum { WEFT_OFI_SEND, WEFT_OFI_RECEIVE, WEFT_OFI_READ, WEFT_OFI_WRITE };

// The provider may use the first part of a context while its request is under way.
struct weft_ofi_context {
	struct fi_context2 providers;
	uint32_t id;
};

// A request has no pointer that Go knows of.
struct weft_ofi_request {
	uint64_t context, local, length, descriptor, peer, remote, key, kind;
};

struct weft_ofi_completion {
	uint32_t id, length;
	int32_t error, provider_error;
};

// The error is why no more were posted, or why the queue could not be read.
struct weft_ofi_counts {
	int posted, taken, error;
};

// Objects come as numbers, which spares cgo its search for Go's pointers in them.
struct weft_ofi_counts weft_ofi_post(uintptr_t ep, const struct weft_ofi_request *requests, int n);
// weft_ofi_poll posts, and then takes at most WEFT_OFI_BATCH completions.
struct weft_ofi_counts weft_ofi_poll(uintptr_t ep, const struct weft_ofi_request *requests, int n,
	uintptr_t cq, struct weft_ofi_completion *into);
