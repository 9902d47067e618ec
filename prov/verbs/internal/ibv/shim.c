//go:build verbs && cgo

#include "shim.h"
#include <dlfcn.h>
#include <string.h>

#define DEFINE(result, name, params, args) \
	static __typeof__(&name) found_##name; \
	result weft_##name params { return found_##name args; }
VERBS_CALLS(DEFINE)
CM_CALLS(DEFINE)

#define FIND(result, name, params, args) \
	if (!(found_##name = dlsym(library, #name))) goto missing;

char *weft_load(void) {
	void *library;
	if (!(library = dlopen("libibverbs.so.1", RTLD_NOW))) goto missing;
	VERBS_CALLS(FIND)
	if (!(library = dlopen("librdmacm.so.1", RTLD_NOW))) goto missing;
	CM_CALLS(FIND)
	return NULL;
missing:;
	const char *why = dlerror();
	return strdup(why ? why : "a symbol is null");
}

int weft_post_send(struct ibv_qp *qp, const struct weft_request *requests, int n) {
	struct ibv_send_wr list[WEFT_BATCH], *bad;
	struct ibv_sge pieces[WEFT_BATCH];
	if (n < 1 || n > WEFT_BATCH) return EINVAL;
	for (int i = 0; i < n; i++) {
		const struct weft_request *r = &requests[i];
		struct ibv_send_wr *w = &list[i];
		pieces[i] = (struct ibv_sge){r->local, r->length, r->lkey};
		*w = (struct ibv_send_wr){
			.wr_id = r->id, .next = i + 1 < n ? w + 1 : NULL, .sg_list = &pieces[i], .num_sge = 1,
			.opcode = r->opcode, .send_flags = r->flags,
		};
		if (r->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || r->opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
			w->wr.atomic.remote_addr = r->remote;
			w->wr.atomic.compare_add = r->compare_add;
			w->wr.atomic.swap = r->swap;
			w->wr.atomic.rkey = r->rkey;
		} else {
			w->wr.rdma.remote_addr = r->remote;
			w->wr.rdma.rkey = r->rkey;
		}
	}
	return ibv_post_send(qp, list, &bad);
}

int weft_post_receives(struct ibv_qp *qp, const struct weft_receive *receives, int n) {
	struct ibv_recv_wr list[WEFT_BATCH], *bad;
	struct ibv_sge pieces[WEFT_BATCH];
	if (n < 1 || n > WEFT_BATCH) return EINVAL;
	for (int i = 0; i < n; i++) {
		pieces[i] = (struct ibv_sge){receives[i].local, receives[i].length, receives[i].lkey};
		list[i] = (struct ibv_recv_wr){
			.wr_id = receives[i].id, .next = i + 1 < n ? &list[i + 1] : NULL, .sg_list = &pieces[i], .num_sge = 1,
		};
	}
	return ibv_post_recv(qp, list, &bad);
}

int weft_bind(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mr *mr, uint64_t id, uint64_t addr, uint64_t length, int keep_key) {
	struct ibv_mw_bind bind = {id, IBV_SEND_SIGNALED, {mr, addr, length, length ? IBV_ACCESS_REMOTE_READ : 0}};
	if (!keep_key) return ibv_bind_mw(qp, mw, &bind);
	struct ibv_send_wr *bad, w = {
		.wr_id = id, .opcode = IBV_WR_BIND_MW, .send_flags = bind.send_flags, .bind_mw = {mw, mw->rkey, bind.bind_info},
	};
	return ibv_post_send(qp, &w, &bad);
}

int weft_offer(struct rdma_cm_id *id, int accept, uint32_t qp, const void *data, uint8_t n) {
	struct rdma_conn_param param = {
		.private_data = data, .private_data_len = n, .retry_count = 7, .rnr_retry_count = 7, .qp_num = qp,
		.responder_resources = 1, .initiator_depth = 1,
	};
	return accept ? weft_rdma_accept(id, &param) : weft_rdma_connect(id, &param);
}
