# A script that builds one `backend` of `source` in `folder`, and never fails. It leaves there the
# file `built`, or else a log and a Python module that gives the reason when it is imported.
cmake_minimum_required(VERSION 3.24)

set(log ${folder}/${backend}-build.log)
set(stand_in ${folder}/_${backend}.py)
# A failed attempt may have cached the compiler that has since been replaced.
if(NOT EXISTS ${folder}/built)
  set(fresh --fresh)
endif()
file(REMOVE ${folder}/built ${log} ${stand_in})

string(TOUPPER ${backend} name)
set(jobs $ENV{CMAKE_BUILD_PARALLEL_LEVEL})
if(NOT jobs)
  cmake_host_system_information(RESULT jobs QUERY NUMBER_OF_LOGICAL_CORES)
endif()
set(recorded RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output
  ECHO_OUTPUT_VARIABLE ECHO_ERROR_VARIABLE)

execute_process(${recorded} COMMAND ${CMAKE_COMMAND} ${fresh} -G ${generator} -S ${source} -B ${folder}
  -C ${folder}/settings.cmake -DXPUFUSE_TESTS=OFF -DXPUFUSE_CPU=OFF -DXPUFUSE_SYCL=OFF
  -DXPUFUSE_CUDA=OFF -DXPUFUSE_${name}=ON)
if(NOT failed)
  execute_process(${recorded} COMMAND ${CMAKE_COMMAND} --build ${folder} --parallel ${jobs})
endif()

if(failed)
  file(WRITE ${log} "${output}")
  file(COPY_FILE ${CMAKE_CURRENT_LIST_DIR}/left_out.py ${stand_in})
  message(WARNING "Leaving out the ${backend} back end, which failed to build: see above, or ${log}. "
    "XPUFUSE_${name}=ON makes this an error, and XPUFUSE_${name}=OFF skips the attempt.")
else()
  file(TOUCH ${folder}/built)
endif()
