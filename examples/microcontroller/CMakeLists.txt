cmake_minimum_required(VERSION 3.16)

# In a project of your own, a toolchain file sets these.
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_C_FLAGS_INIT "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16")
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
project(firmware C)

# The exported model. Copy these lines.
set(MODEL_DIR ${CMAKE_BINARY_DIR}/model CACHE PATH "Output directory of `edgediag export --format c`")
add_library(model STATIC ${MODEL_DIR}/model.c)
target_include_directories(model PUBLIC ${MODEL_DIR})
target_compile_options(model PRIVATE -O2 -ffunction-sections -fdata-sections)
target_link_libraries(model PUBLIC m -Wl,--gc-sections)

# QEMU's board starts from address 0, and rdimon lets the program use the host's terminal and files.
add_executable(firmware.elf main.c startup.c)
target_link_libraries(firmware.elf PRIVATE model)
target_link_options(firmware.elf PRIVATE --specs=rdimon.specs -Wl,--section-start=.vectors=0,--undefined=vectors)
