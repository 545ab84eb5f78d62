/* Prints the UUIDs of the GPUs and MIG devices that NVML shows. It finds the library as any program does. */
#include <dlfcn.h>
#include <stdio.h>

int main(void) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW), *gpu, *part;
    if (!library) return puts(dlerror()), 1;
    int (*init)(void) = dlsym(library, "nvmlInit_v2");
    int (*gpu_at)(unsigned, void **) = dlsym(library, "nvmlDeviceGetHandleByIndex_v2");
    int (*part_at)(void *, unsigned, void **) = dlsym(library, "nvmlDeviceGetMigDeviceHandleByIndex");
    int (*uuid)(void *, char *, unsigned) = dlsym(library, "nvmlDeviceGetUUID");
    char text[96];
    if (init()) return puts("nvmlInit failed"), 1;
    for (unsigned index = 0; !gpu_at(index, &gpu) && !uuid(gpu, text, sizeof text); index++) {
        printf("%s ", text);
        for (unsigned slot = 0; slot < 7; slot++)
            if (!part_at(gpu, slot, &part) && !uuid(part, text, sizeof text)) printf("%s ", text);
    }
    return 0;
}
