// Calls into rdma-core through dlopen, typed by its own headers.
#pragma once
#include <errno.h>
#include <stdlib.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#define VERBS_CALLS(X) \
	X(struct ibv_device **, ibv_get_device_list, (int *n), (n)) \
	X(void, ibv_free_device_list, (struct ibv_device **l), (l)) \
	X(const char *, ibv_get_device_name, (struct ibv_device *d), (d)) \
	X(struct ibv_context *, ibv_open_device, (struct ibv_device *d), (d)) \
	X(int, ibv_close_device, (struct ibv_context *c), (c)) \
	X(int, ibv_query_device, (struct ibv_context *c, struct ibv_device_attr *a), (c, a)) \
	X(int, ibv_query_port, (struct ibv_context *c, uint8_t n, struct ibv_port_attr *a), (c, n, (struct _compat_ibv_port_attr *)a)) \
	X(const char *, ibv_port_state_str, (enum ibv_port_state s), (s)) \
	X(const char *, ibv_wc_status_str, (enum ibv_wc_status s), (s)) \
	X(const char *, ibv_event_type_str, (enum ibv_event_type t), (t)) \
	X(int, ibv_get_async_event, (struct ibv_context *c, struct ibv_async_event *e), (c, e)) \
	X(void, ibv_ack_async_event, (struct ibv_async_event *e), (e)) \
	X(struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *c), (c)) \
	X(int, ibv_dealloc_pd, (struct ibv_pd *p), (p)) \
	X(struct ibv_mr *, ibv_reg_mr_iova2, (struct ibv_pd *p, uintptr_t a, size_t n, uint64_t iova, unsigned rights), (p, (void *)a, n, iova, rights)) \
	X(int, ibv_dereg_mr, (struct ibv_mr *m), (m)) \
	X(struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context *c), (c)) \
	X(int, ibv_destroy_comp_channel, (struct ibv_comp_channel *c), (c)) \
	X(struct ibv_cq *, ibv_create_cq, (struct ibv_context *c, int n, struct ibv_comp_channel *ch, int v), (c, n, NULL, ch, v)) \
	X(int, ibv_destroy_cq, (struct ibv_cq *q), (q)) \
	X(int, ibv_get_cq_event, (struct ibv_comp_channel *c, struct ibv_cq **q, void **x), (c, q, x)) \
	X(void, ibv_ack_cq_events, (struct ibv_cq *q, unsigned n), (q, n)) \
	X(struct ibv_qp *, ibv_create_qp, (struct ibv_pd *p, struct ibv_qp_init_attr *a), (p, a)) \
	X(int, ibv_query_gid, (struct ibv_context *c, uint8_t port, int index, union ibv_gid *g), (c, port, index, g)) \
	X(struct ibv_ah *, ibv_create_ah, (struct ibv_pd *p, struct ibv_ah_attr *a), (p, a)) \
	X(struct ibv_mr *, ibv_reg_mr, (struct ibv_pd *p, uintptr_t a, size_t n, int rights), (p, (void *)a, n, rights)) \
	X(int, ibv_destroy_ah, (struct ibv_ah *h), (h)) \
	X(int, ibv_attach_mcast, (struct ibv_qp *q, const union ibv_gid *g, uint16_t lid), (q, g, lid)) \
	X(int, ibv_detach_mcast, (struct ibv_qp *q, const union ibv_gid *g, uint16_t lid), (q, g, lid)) \
	X(int, ibv_modify_qp, (struct ibv_qp *q, struct ibv_qp_attr *a, int mask), (q, a, mask)) \
	X(int, ibv_destroy_qp, (struct ibv_qp *q), (q))

#define CM_CALLS(X) \
	X(struct ibv_context **, rdma_get_devices, (int *n), (n)) \
	X(void, rdma_free_devices, (struct ibv_context **l), (l)) \
	X(struct rdma_event_channel *, rdma_create_event_channel, (void), ()) \
	X(void, rdma_destroy_event_channel, (struct rdma_event_channel *c), (c)) \
	X(int, rdma_create_id, (struct rdma_event_channel *c, struct rdma_cm_id **i, enum rdma_port_space s), (c, i, NULL, s)) \
	X(int, rdma_destroy_id, (struct rdma_cm_id *i), (i)) \
	X(int, rdma_set_option, (struct rdma_cm_id *i, int level, int name, void *value, size_t n), (i, level, name, value, n)) \
	X(int, rdma_bind_addr, (struct rdma_cm_id *i, struct sockaddr *a), (i, a)) \
	X(int, rdma_listen, (struct rdma_cm_id *i, int backlog), (i, backlog)) \
	X(int, rdma_resolve_addr, (struct rdma_cm_id *i, struct sockaddr *from, struct sockaddr *to, int ms), (i, from, to, ms)) \
	X(int, rdma_resolve_route, (struct rdma_cm_id *i, int ms), (i, ms)) \
	X(int, rdma_connect, (struct rdma_cm_id *i, struct rdma_conn_param *p), (i, p)) \
	X(int, rdma_accept, (struct rdma_cm_id *i, struct rdma_conn_param *p), (i, p)) \
	X(int, rdma_reject, (struct rdma_cm_id *i, const void *data, uint8_t n), (i, data, n)) \
	X(int, rdma_establish, (struct rdma_cm_id *i), (i)) \
	X(int, rdma_init_qp_attr, (struct rdma_cm_id *i, struct ibv_qp_attr *a, int *mask), (i, a, mask)) \
	X(int, rdma_get_cm_event, (struct rdma_event_channel *c, struct rdma_cm_event **e), (c, e)) \
	X(int, rdma_join_multicast, (struct rdma_cm_id *i, struct sockaddr *a), (i, a, NULL)) \
	X(int, rdma_leave_multicast, (struct rdma_cm_id *i, struct sockaddr *a), (i, a)) \
	X(int, rdma_ack_cm_event, (struct rdma_cm_event *e), (e)) \
	X(const char *, rdma_event_str, (enum rdma_cm_event_type t), (t))

#define DECLARE(result, name, params, args) result weft_##name params;
VERBS_CALLS(DECLARE)
CM_CALLS(DECLARE)

enum { WEFT_BATCH = 64 }; // the most requests or completions in one call

// weft_request is a send request with one piece, and no pointer.
struct weft_request {
	uint64_t id, local, remote, compare_add, swap;
	uint32_t length, lkey, rkey, opcode, flags;
};

struct weft_receive {
	uint64_t id, local;
	uint32_t length, lkey;
};

// weft_load returns NULL, or a message that the caller frees.
char *weft_load(void);
int weft_post_send(struct ibv_qp *qp, const struct weft_request *requests, int n);
int weft_post_receives(struct ibv_qp *qp, const struct weft_receive *receives, int n);
// weft_bind opens a window for reading or, with no length, closes it. See Window.Open for keep_key.
int weft_bind(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mr *mr, uint64_t id, uint64_t addr, uint64_t length, int keep_key);
int weft_offer(struct rdma_cm_id *id, int accept, uint32_t qp, const void *data, uint8_t n);
