#include "isas.h"

const std::vector<const Isa*>& isas() {
    static const std::vector<const Isa*> found = [] {
        std::vector<const Isa*> list = {&ISA_PORTABLE};
#if defined(__x86_64__)
        if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return list;  // all such have F16C
        list.push_back(&ISA_AVX2);
        if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
            !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
            return list;
        list.push_back(&ISA_AVX512);
        if (__builtin_cpu_supports("avx512vnni")) list.push_back(&ISA_AVX512VNNI);
#endif
        return list;
    }();
    return found;
}
