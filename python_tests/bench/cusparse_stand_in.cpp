// The part of cuSPARSE that bench/cusparse.py calls, on the CPU and in float32. NVIDIA's own header
// declares these functions, so the compiler checks their signatures and supplies the constants.
#include <cusparse.h>

#include <algorithm>

struct cusparseSpMatDescr {
  bool coo;
  int64_t edges;
  void *rows, *columns, *values;
};
struct cusparseDnMatDescr {
  int64_t rows, width;
  void* values;
};

static cusparseStatus_t require(bool valid) {
  return valid ? CUSPARSE_STATUS_SUCCESS : CUSPARSE_STATUS_INVALID_VALUE;
}

const char* cusparseGetErrorString(cusparseStatus_t) { return "the stand-in refuses"; }

cusparseStatus_t cusparseCreate(cusparseHandle_t*) { return CUSPARSE_STATUS_SUCCESS; }

cusparseStatus_t cusparseCreateCoo(cusparseSpMatDescr_t* a, int64_t, int64_t, int64_t edges,
                                   void* rows, void* columns, void* values,
                                   cusparseIndexType_t index, cusparseIndexBase_t base,
                                   cudaDataType type) {
  *a = new cusparseSpMatDescr{true, edges, rows, columns, values};
  if (type == CUDA_R_16BF) return CUSPARSE_STATUS_NOT_SUPPORTED;
  return require(index == CUSPARSE_INDEX_32I && base == CUSPARSE_INDEX_BASE_ZERO &&
                 type == CUDA_R_32F);
}

cusparseStatus_t cusparseCreateCsr(cusparseSpMatDescr_t* a, int64_t m, int64_t n, int64_t edges,
                                   void* ptr, void* columns, void* values,
                                   cusparseIndexType_t ptr_index, cusparseIndexType_t index,
                                   cusparseIndexBase_t base, cudaDataType type) {
  const auto status = cusparseCreateCoo(a, m, n, edges, ptr, columns, values, index, base, type);
  (*a)->coo = false;
  return status ? status : require(ptr_index == index);
}

cusparseStatus_t cusparseCreateDnMat(cusparseDnMatDescr_t* x, int64_t rows, int64_t width,
                                     int64_t stride, void* values, cudaDataType type,
                                     cusparseOrder_t order) {
  *x = new cusparseDnMatDescr{rows, width, values};
  return require(stride == width && type == CUDA_R_32F && order == CUSPARSE_ORDER_ROW);
}

cusparseStatus_t cusparseDnMatSetValues(cusparseDnMatDescr_t x, void* values) {
  x->values = values;
  return CUSPARSE_STATUS_SUCCESS;
}

#define PROBLEM                                                                            \
  cusparseHandle_t, cusparseOperation_t op_a, cusparseOperation_t op_x, const void *alpha, \
      cusparseConstSpMatDescr_t a, cusparseConstDnMatDescr_t x, const void *beta,          \
      cusparseDnMatDescr_t out, cudaDataType type, cusparseSpMMAlg_t algorithm

// The workspace holds the row of each edge.
cusparseStatus_t cusparseSpMM_bufferSize(PROBLEM, size_t* bytes) {
  *bytes = a->edges * sizeof(int);
  const bool csr = algorithm == CUSPARSE_SPMM_CSR_ALG1 || algorithm == CUSPARSE_SPMM_CSR_ALG2 ||
                   algorithm == CUSPARSE_SPMM_CSR_ALG3;
  return require((a->coo ? algorithm == CUSPARSE_SPMM_COO_ALG4 : csr) && type == CUDA_R_32F &&
                 op_a == CUSPARSE_OPERATION_NON_TRANSPOSE && op_x == op_a);
}

cusparseStatus_t cusparseSpMM_preprocess(PROBLEM, void* workspace) {
  const int* rows = (int*)a->rows;
  for (int e = 0; e < a->edges; ++e)
    ((int*)workspace)[e] =
        a->coo ? rows[e] : std::upper_bound(rows, rows + out->rows, e) - rows - 1;
  return CUSPARSE_STATUS_SUCCESS;
}

cusparseStatus_t cusparseSpMM(PROBLEM, void* workspace) {
  float *sums = (float*)out->values, *sent = (float*)x->values, *weight = (float*)a->values;
  const int *target = (int*)workspace, *source = (int*)a->columns;
  std::fill_n(sums, out->rows * out->width, 0.f);
  for (int e = 0; e < a->edges; ++e)
    for (int f = 0; f < x->width; ++f)
      sums[target[e] * out->width + f] += weight[e] * sent[source[e] * x->width + f];
  return require(*(float*)alpha == 1 && *(float*)beta == 0);
}
